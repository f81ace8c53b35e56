"""The recipes in docs/usage.md, run as written."""

import asyncio
import re
import shlex
import sys

import pytest
import torch

import eagerlayout
from tests.networks import classifier, images, labels
from tests.processes import REPOSITORY, run
from tests.support import CLOSE
from tests.workflows.test_trainers import nothing_remembered, resnet  # noqa: F401

pytestmark = pytest.mark.usefixtures("forced", "switched_off_afterwards")


def recipe(title):
    page = (REPOSITORY / "docs/usage.md").read_text()
    return re.search(rf"^### {title}\n.*?^```\w+\n(.*?)^```", page, re.M | re.S)[1]


def follow(title, **names):
    names.update(eagerlayout=eagerlayout, torch=torch)
    exec(recipe(title), names)
    return names


def test_hugging_face_trainer(tmp_path):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")
    model, dataset = resnet(transformers)
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, max_steps=1, report_to="none")
    follow("Hugging Face's Trainer", model=model, arguments=arguments, dataset=dataset)
    assert eagerlayout.stats().hidden_convs > 0


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
def test_lightning(tmp_path, monkeypatch):
    lightning = pytest.importorskip("lightning")

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = classifier()

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    monkeypatch.chdir(tmp_path)
    loader = torch.utils.data.DataLoader(list(zip(images(batch=2), labels(batch=2), strict=True)), 2)
    follow("Lightning", module=Classifier(), loader=loader)
    assert eagerlayout.stats().hidden_convs > 0


def test_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\ntorch.nn.Conv2d(8, 8, 3)(torch.randn(2, 8, 6, 6)).sum().item()"
    )
    launcher, *arguments = shlex.split(recipe("torchrun"))
    assert launcher == "torchrun"
    command = (sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--master-port=0")
    result = run(*command, *arguments, cwd=tmp_path, EAGERLAYOUT_FORCE=1, EAGERLAYOUT_CPU_KERNELS=0)
    assert result.stderr.count("1  convolutions in a hidden layout") == 2


def test_notebook():
    async def cell(function):
        return function()

    asyncio.run(cell(lambda: follow("A notebook")))
    asyncio.run(cell(lambda: classifier()(images()).tolist()))
    assert eagerlayout.stats().hidden_convs > 0


def test_server():
    model, x = classifier().eval(), images()
    want = model(x).tolist()
    handle = follow("A server", model=model, example=x)["handle"]
    eagerlayout.reset_stats()
    torch.testing.assert_close(asyncio.run(handle(x)), want, **CLOSE)
    assert eagerlayout.stats().folds > 0


@pytest.mark.gpu
def test_cuda_graph():
    model, x = classifier("cuda").eval(), images("cuda")
    want = model(x * 2)
    names = follow("A CUDA graph", model=model, static_input=x.clone(), batch=x * 2)
    torch.testing.assert_close(names["static_output"], want, **CLOSE)
    stats = eagerlayout.stats()
    assert stats.hidden_convs and stats.folds
