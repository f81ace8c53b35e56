"""Whole networks: outputs, gradients and their strides are eager's, and the layout is seldom restored.

A deep network with random weights and batch norms magnifies rounding, and one ReLU that flips changes every
gradient before it. So results are compared closely only in float64. In lower precision, the error against
float64 is compared with eager's own.
"""

import copy

import pytest
import torch
from torch import nn
from torch.utils import _pytree

import eagerlayout
from tests.support import assert_same
from tests.workflows.architectures import ARCHITECTURES

MAX_RESTORES_PER_CONVOLUTION = 0.1


def names(*quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in ARCHITECTURES]


def build(name, device):
    architecture = ARCHITECTURES[name]
    model = architecture.build().to(device)
    with torch.no_grad():
        for parameter in model.parameters():
            # Scales that start at or near zero would hide their branch from the comparison.
            if parameter.squeeze().dim() == 1 and parameter.abs().max() < 1e-3:
                parameter.uniform_(0.1, 0.3)
    return model, torch.randn(architecture.shape, device=device)


def step(model, x, autocast=False):
    torch.manual_seed(0)
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        outputs = _pytree.tree_leaves(model(x))
    if torch.is_grad_enabled():
        sum((output * torch.randn(output.shape).to(output)).sum() for output in outputs).backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    return {"outputs": outputs, "gradients": gradients, "buffers": list(model.buffers())}


def with_and_without(model, x, autocast=False):
    stock, mine = copy.deepcopy(model), copy.deepcopy(model)
    want = step(stock, x, autocast)
    eagerlayout.reset_stats()
    with eagerlayout.enable():
        got = step(mine, x, autocast)
    stats = eagerlayout.stats()
    assert_same(got, want, rtol=0, atol=torch.inf)
    return got, want, stats


def error(got, want):
    got, want = ([tensor.detach().double() for tensor in tensors] for tensors in (got, want))
    distance = sum((mine - stock).square().sum() for mine, stock in zip(got, want, strict=True))
    return float(distance / (sum(stock.square().sum() for stock in want) + 1e-300)) ** 0.5


def assert_close_in_float64(got, want):
    for part in want:
        # A gradient that is zero in theory is all rounding, so each is measured against the largest too.
        floor = 1e-9 * max((tensor.abs().max().item() for tensor in want[part] if tensor.numel()), default=0)
        assert_same(got[part], want[part], rtol=1e-6, atol=floor)


def assert_layout_survived(stats):
    assert stats.restores < MAX_RESTORES_PER_CONVOLUTION * stats.hidden_convs, stats


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("name", names("resnet10t", "shufflenet_v2_x0_5", "unet"))
def test_training_in_float64(forced, where, name):
    model, x = build(name, where)
    got, want, stats = with_and_without(model.double(), x.double())
    assert_close_in_float64(got, want)
    assert_layout_survived(stats)


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize(
    "name", [name for name in names("resnet10t", "lcnet_050") if name.values[0] != "retinanet"]
)
def test_inference_in_float64(forced, where, name):
    model, x = build(name, where)
    with torch.no_grad():
        got, want, stats = with_and_without(model.double().eval(), x.double())
    assert_close_in_float64(got, want)
    assert_layout_survived(stats)


def test_with_kernels(device):
    model, x = build("unet", device)
    got, want, stats = with_and_without(model.double(), x.double()[:, :, :8, :8].contiguous())
    assert_close_in_float64(got, want)
    assert_layout_survived(stats)
    assert stats.launches > 0


def without_randomness(model):
    """Random masks differ between dtypes."""
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd) or type(module).__name__ == "StochasticDepth":
            module.eval()
    return model


def assert_as_accurate_as_eager(model, x, autocast):
    model = without_randomness(model)
    exact = step(copy.deepcopy(model).double(), x.double())
    got, want, stats = with_and_without(model, x, autocast)
    # The floor for gradients allows for a few flipped ReLUs, where eager happens to have none.
    for part, floor in {"outputs": 1e-2 if autocast else 1e-4, "gradients": 5e-2, "buffers": 1e-4}.items():
        assert error(got[part], exact[part]) <= 4 * error(want[part], exact[part]) + floor, part
    return stats


@pytest.mark.parametrize("name", names("resnet10t", "squeezenet1_1"))
def test_training_on_the_cpu_as_users_do(name):
    """There are no kernels here, so only what torch itself runs channels-last keeps the layout."""
    assert assert_as_accurate_as_eager(*build(name, "cpu"), autocast=False).hidden_convs > 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", names("resnet18", "mobilenet_v2", "convnextv2_atto", "unet", "r3d_18"))
def test_training_under_autocast(forced, name):
    stats = assert_as_accurate_as_eager(*build(name, "cuda"), autocast=True)
    assert_layout_survived(stats)
    assert stats.launches > 0
