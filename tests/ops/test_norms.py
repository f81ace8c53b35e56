"""Norms, softmax and cross entropy, forward and backward."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import eagerlayout
from tests.support import CLOSE, LOOSE, check, on_every_backend

FUSED = {"launches": bool, "replays": 0, "restores": 0}
NORMS = {
    "batch": (lambda: nn.BatchNorm2d(24), (4, 24, 9, 11)),
    "batch, plain": (lambda: nn.BatchNorm2d(8, affine=False, track_running_stats=False), (4, 8, 5, 5)),
    "batch, cumulative": (lambda: nn.BatchNorm1d(16, momentum=None), (300, 16)),
    "batch, 1d": (lambda: nn.BatchNorm1d(6), (5, 6, 13)),
    "batch, 3d": (lambda: nn.BatchNorm3d(8), (2, 8, 3, 4, 5)),
    "batch, eval": (lambda: nn.BatchNorm2d(8).eval(), (4, 8, 5, 5)),
    "instance": (lambda: nn.InstanceNorm2d(8, affine=True, track_running_stats=True), (3, 8, 5, 6)),
    "layer": (lambda: nn.LayerNorm(48), (3, 10, 48)),
    "layer, two dims": (lambda: nn.LayerNorm((5, 7), bias=False), (6, 5, 7)),
    "layer, plain": (lambda: nn.LayerNorm(9000, elementwise_affine=False), (3, 9000)),
    "rms": (lambda: nn.RMSNorm(40), (3, 7, 40)),
    "group": (lambda: nn.GroupNorm(4, 16), (3, 16, 6, 7)),
    "group, of one": (lambda: nn.GroupNorm(8, 8), (1, 8, 30)),
    "group, plain": (lambda: nn.GroupNorm(1, 6, affine=False), (2, 6, 3, 4, 5)),
    "softmax": (lambda: nn.Softmax(-1), (5, 3, 33)),
    "softmax, channels": (lambda: nn.Softmax(1), (2, 7, 5, 6)),
    "log softmax": (lambda: nn.LogSoftmax(1), (3, 9001)),
    "log softmax, split": (lambda: nn.LogSoftmax(0), (700, 5)),
}


def step(module, x, upstream):
    module, x = copy.deepcopy(module), x.clone().requires_grad_()
    y = module(x * 1.5).tanh()
    y.backward(upstream)
    return y, x.grad, [each.grad for each in module.parameters()], list(module.buffers())


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@on_every_backend
def test_forward_and_backward(name, dtype, device):
    make, shape = NORMS[name]
    module = make().to(device, torch.float32 if "batch" in name and dtype == torch.bfloat16 else dtype)
    for parameter in module.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    x, upstream = (
        (torch.randn(shape, device=device) + 0.5).to(dtype),
        torch.randn(shape, device=device).to(dtype),
    )
    tolerance = {torch.float64: {"rtol": 1e-9, "atol": 1e-9}, torch.float32: CLOSE}.get(
        dtype, {"rtol": 0.05, "atol": 0.3}
    )
    check(lambda: step(module, x, upstream), expect=FUSED, tolerance=tolerance, repeats=1)


@pytest.mark.parametrize("name", ["batch", "batch, eval", "instance", "group", "softmax, channels"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_channels_last_program(name, dtype, device):
    make, shape = NORMS[name]
    module = make().to(device, torch.float32 if "batch" in name else dtype)
    x = torch.randn(shape, device=device).to(dtype, memory_format=torch.channels_last)
    tolerance = LOOSE if dtype == torch.float32 else {"rtol": 0.05, "atol": 0.3}
    for upstream in (torch.randn_like(x), torch.randn(shape, device=device).to(dtype)):
        check(lambda: step(module, x, upstream), expect="launches", tolerance=tolerance, repeats=1)  # noqa: B023


@on_every_backend
def test_softmax_of_masked_rows(device):
    x = torch.randn(4, 20, device=device) * 50
    x[0], x[1, 3:], x[2, 0] = float("-inf"), float("-inf"), float("nan")
    check(lambda: (x.softmax(1), x.log_softmax(1)), expect={"launches": 1}, tolerance=CLOSE)


@pytest.mark.parametrize("length", [9001, 12288])
def test_long_rows_find_their_maximum_and_their_sum_in_one_pass(length, device):
    x = torch.randn(7, length, device=device) * 20
    x[0], x[1, 3:], x[2, :-1], x[3, 77] = float("-inf"), float("-inf"), float("-inf"), float("nan")
    x[4, 5000], x[5], x[6] = float("inf"), torch.finfo(x.dtype).min, x[6].sort().values + 1e4
    for function in (torch.softmax, torch.log_softmax):
        with eagerlayout.explain() as report:
            check(lambda: function(x, 1), expect={"launches": 1}, tolerance=CLOSE)  # noqa: B023
        assert any("peaks" in source for source in report.kernels.values())


@on_every_backend
def test_group_norm_of_a_hidden_layout(device):
    conv, norm = nn.Conv2d(8, 16, 3).to(device), nn.GroupNorm(4, 16).to(device)
    x, upstream = torch.randn(3, 8, 8, 9, device=device), torch.randn(3, 16, 6, 7, device=device)
    check(
        lambda: step(nn.Sequential(conv, norm), x, upstream),
        expect={**FUSED, "hidden_convs": 2},
        tolerance=LOOSE,
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("classes", [10, 9001])
@on_every_backend
def test_cross_entropy(reduction, classes, device):
    check_cross_entropy(reduction, classes, device)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("classes", [10, 9001])
def test_cross_entropy_as_written_for_the_gpu(reduction, classes, gpu_lowerings):
    with eagerlayout.explain() as report:
        check_cross_entropy(reduction, classes, "cpu")
    assert any("index0_stride" in source for source in report.kernels.values())


def check_cross_entropy(reduction, classes, device):
    logits = torch.randn(2, 6, classes, device=device).bfloat16()
    target = torch.randint(classes, (12,), device=device)
    target[::5] = -100
    target[1], target[2] = 0, classes - 1

    def program():
        x = logits.clone().requires_grad_()
        loss = F.cross_entropy(x.float().view(12, -1), target, reduction=reduction)
        loss.sum().backward()
        return loss, x.grad

    check(program, expect=FUSED, tolerance={"rtol": 1e-2, "atol": 1e-5})
