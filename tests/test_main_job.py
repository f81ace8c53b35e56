"""Unmodified convolutional networks, end to end."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import eagerlayout
from tests.networks import conv, images, photographs, pretrained_resnet18
from tests.support import CLOSE, LOOSE, check

MAX_PYTHON_CALLS = 10


@pytest.mark.parametrize(
    ("device", "force"), [("cpu", "0"), ("cpu", "1"), pytest.param("cuda", "0", marks=pytest.mark.gpu)]
)
def test_warm_resnet18_step_stays_out_of_python(device, force, monkeypatch):
    monkeypatch.setenv("EAGERLAYOUT_FORCE", force)
    model = pytest.importorskip("torchvision").models.resnet18(num_classes=10).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    x, target = torch.randn(4, 3, 64, 64, device=device), torch.arange(4, device=device)

    @eagerlayout.enable
    def step():
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = F.cross_entropy(model(x), target)
        loss.backward()
        optimizer.step()

    for _ in range(3):
        step()
        eagerlayout.wait_for_kernels()
    eagerlayout.reset_stats()
    step()
    stats = eagerlayout.stats()
    assert stats.python_calls <= MAX_PYTHON_CALLS, stats
    # By default the CPU leaves the late layers alone, whose weights outweigh their inputs.
    assert stats.hidden_convs >= 2 * (5 if (device, force) == ("cpu", "0") else 20), stats
    assert stats.plans_built == 0, stats
    if device == "cuda":
        assert stats.launches > 0 and stats.replays == 0, stats


def test_view_flattens_a_convolutions_output(device):
    def program():
        layer, head = conv(device), nn.Linear(16 * 8 * 8, 4, device=device)
        x = layer(images(device)).relu()
        flat = x.view(x.size(0), -1)
        head(flat).square().sum().backward()
        return x, flat, layer.weight.grad, head.weight.grad

    check(program, expect={"hidden_convs": 2, "launches": bool}, tolerance=CLOSE)


def accuracy_on_digits(device, scope):
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    x = torch.tensor(digits.images, dtype=torch.float32, device=device).unsqueeze(1) / 16
    target = torch.tensor(digits.target, device=device)
    torch.manual_seed(0)
    held_out, training = torch.randperm(len(x)).to(device).split([517, 1280])
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
    ).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    autocast = torch.autocast(device, torch.bfloat16, enabled=device == "cuda")
    with scope:
        for _ in range(5):
            for batch in training.split(64):
                optimizer.zero_grad()
                with autocast:
                    loss = F.cross_entropy(model(x[batch]), target[batch])
                loss.backward()
                optimizer.step()
            # An epoch is over before a kernel has compiled.
            eagerlayout.wait_for_kernels()
        with torch.no_grad(), autocast:
            return (model.eval()(x[held_out]).argmax(1) == target[held_out]).float().mean().item()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_cnn_learns_digits_as_well_as_in_eager(device):
    stock = accuracy_on_digits(device, contextlib.nullcontext())
    mine = accuracy_on_digits(device, eagerlayout.enable())
    assert stock > 0.96
    assert mine == pytest.approx(stock, abs=0.01)
    stats = eagerlayout.stats()
    assert stats.hidden_convs > 0, stats
    if device == "cuda":
        assert stats.launches > stats.replays, stats


def test_pretrained_resnet18_names_photographs_as_in_eager():
    model, x = pretrained_resnet18(), photographs()

    @torch.inference_mode()
    def program():
        scores = model(x)
        return scores, scores.topk(5).indices.tolist()

    check(program, expect={"hidden_convs": 20, "folds": 20}, tolerance=LOOSE)
