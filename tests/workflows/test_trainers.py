"""Training frameworks that own the loop."""

import os
import sys
from unittest import mock

import pytest
import torch

from tests.networks import classifier, images, labels
from tests.support import CLOSE, check

OPTIMISED = {"hidden_convs": bool, "launches": bool}


@pytest.fixture(autouse=True)
def nothing_remembered():
    """Both frameworks set variables, and Accelerate keeps its first device for the whole process."""
    with mock.patch.dict(os.environ):
        yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)


def resnet(transformers):
    config = transformers.ResNetConfig(
        num_channels=16,
        embedding_size=16,
        hidden_sizes=[16],
        depths=[1],
        layer_type="basic",
        hidden_act="silu",
    )
    examples = [{"pixel_values": x, "labels": i % 2} for i, x in enumerate(images(batch=4, size=16))]
    return transformers.ResNetForImageClassification(config), examples


def gpt2(transformers):
    config = transformers.GPT2Config(
        vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    examples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (4, 8))]
    return transformers.GPT2LMHeadModel(config), examples


@pytest.mark.parametrize(
    ("build", "expect"), [(resnet, OPTIMISED), (gpt2, "launches")], ids=["resnet", "gpt2"]
)
def test_hugging_face_trainer(device, build, expect, tmp_path):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")

    def program():
        model, examples = build(transformers)
        arguments = transformers.TrainingArguments(
            tmp_path,
            use_cpu=device == "cpu",
            max_steps=2,
            learning_rate=0.01,
            adam_epsilon=1e-3,
            per_device_train_batch_size=2,
            per_device_eval_batch_size=2,
            save_steps=1,
            report_to="none",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=examples, eval_dataset=examples)
        losses = trainer.train().training_loss, trainer.evaluate()["eval_loss"]
        return losses, type(model).from_pretrained(tmp_path / "checkpoint-2").state_dict()

    check(program, expect=expect, tolerance=CLOSE, repeats=1)


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
def test_lightning(device, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = classifier()

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("loss", self.training_step(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    def program():
        loader = torch.utils.data.DataLoader(list(zip(images(batch=4), labels(batch=4), strict=True)), 2)
        trainer = lightning.Trainer(
            accelerator=device,
            devices=1,
            max_epochs=2,
            gradient_clip_val=1,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            default_root_dir=tmp_path,
        )
        trainer.fit(Classifier(), loader, loader)
        saved = torch.load(trainer.checkpoint_callback.best_model_path)
        return trainer.callback_metrics["loss"], saved["state_dict"]

    check(program, expect={**OPTIMISED, "folds": bool}, tolerance=CLOSE, repeats=1)
