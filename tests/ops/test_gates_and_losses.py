"""Ops that are short decompositions, in both passes."""

import contextlib
import itertools
import math
import re

import pytest
import torch
import torch.nn.functional as F

import eagerlayout
from tests.support import CLOSE, EXACT, HALF, check, on_every_backend, raised

# Each takes two tensors of one shape.
PROGRAMS = {
    "prelu": lambda x, y: F.prelu(x, y[0, :, 0]),
    "prelu with one slope": lambda x, y: F.prelu(x, y[0, 0, :1]),
    "glu": lambda x, y: F.glu(x.contiguous(), 1),
    "glu of rows": lambda x, y: F.glu(x.contiguous()),
    "logsumexp": lambda x, y: x.logsumexp(-1),
    "logsumexp across": lambda x, y: x.logsumexp((0, 2), keepdim=True),
    "safe softmax": lambda x, y: torch._safe_softmax(x, -1),
    "mse": F.mse_loss,
    "sum of squares": lambda x, y: F.mse_loss(x, y, reduction="sum"),
    "bce": lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid()),
    "weighted bce": lambda x, y: F.binary_cross_entropy_with_logits(
        x, y.sigmoid(), y.detach()[0].abs(), reduction="sum", pos_weight=y.detach()[0, 0].abs()
    ),
}


@contextlib.contextmanager
def none_left_to_eager():
    """The counters would not tell, since the ops around these are fused either way."""
    with eagerlayout.explain() as report:
        yield
    unfused = [entry.op for entry in report.entries if entry.kind == "fallback"]
    assert not [op for op in unfused if re.search("prelu|glu|logsumexp|softmax|mse_loss|cross_entropy", op)]


def both_passes(name, *operands):
    x, y = (each.detach().requires_grad_() for each in operands)
    result = PROGRAMS[name](x, y)
    return result, torch.autograd.grad(result, (x, y), result.detach() * 0.5, allow_unused=True)


def laid_out(shape, order, device):
    return torch.randn([shape[order.index(dim)] for dim in range(3)], device=device).permute(order)


@on_every_backend
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@none_left_to_eager()
def test_fuses_with_its_producer(name, dtype, device):
    x, y = torch.randn(2, 3, 6, 20, device=device).to(dtype)
    tolerance = CLOSE if dtype == torch.float32 else HALF
    check(
        lambda: PROGRAMS[name](x * 2, y), expect={"launches": 1, "replays": 0}, tolerance=tolerance, repeats=1
    )
    if dtype == torch.float32:
        check(
            lambda: both_passes(name, x, y),
            expect={"launches": bool, "replays": 0},
            tolerance=CLOSE,
            repeats=1,
        )


@pytest.mark.parametrize("name", PROGRAMS)
def test_has_eagers_strides(name, device, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    orders = [(0, 1, 2), (2, 0, 1), (1, 0, 2)]
    cases = itertools.product([(3, 6, 4), (1, 2, 4)], orders, orders[:2])
    operands = [[laid_out(shape, order, device) for order in pair] for shape, *pair in cases]
    expect = "launches" if device == "cuda" else "replays"
    check(lambda: [both_passes(name, *each) for each in operands], expect=expect, tolerance=CLOSE, repeats=1)


@on_every_backend
@pytest.mark.parametrize("name", ["prelu", "glu", "logsumexp", "safe softmax"])
@none_left_to_eager()
def test_infinities_and_nans(name, device):
    x, y = torch.randn(2, 3, 6, 20, device=device)
    x[0, 0], x[0, 1, :7], x[0, 2, 3], x[0, 3, 5], x[1, 0] = -math.inf, -math.inf, math.inf, math.nan, 1e4
    tolerance = EXACT if name == "prelu" else CLOSE
    check(lambda: PROGRAMS[name](x * 2, y), expect={"launches": 1}, tolerance=tolerance, repeats=1)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("weighted", [False, True])
@none_left_to_eager()
def test_binary_cross_entropy(gpu, weighted, reduction):
    x, truth = torch.rand(2, 3, 6, 20, device=gpu)
    weight = torch.rand(20, device=gpu) if weighted else None
    # Eager bounds the logarithms, and the gradient's denominator.
    x[0, 0, :4], truth[0, 0, :4] = torch.tensor([[0, 0, 1, 1], [0, 1, 0, 1]], device=gpu)

    def program():
        leaf = x.detach().requires_grad_()
        loss = F.binary_cross_entropy(leaf * leaf, truth, weight, reduction=reduction)
        return loss, torch.autograd.grad(loss * 3, leaf)

    check(program, expect={"launches": bool, "replays": 0}, tolerance=CLOSE)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@none_left_to_eager()
def test_binary_cross_entropy_in_half_precision(gpu, dtype):
    x, truth = torch.rand(2, 3, 6, 20, device=gpu).to(dtype)
    check(
        lambda: F.binary_cross_entropy(x * x, truth), expect={"launches": bool, "replays": 0}, tolerance=HALF
    )


@pytest.mark.parametrize("bad", [-0.5, 1.5, math.nan])
def test_the_cpu_raises_for_a_probability_out_of_range(cpu_kernels, bad):
    def program():
        x = torch.tensor([0.5, bad]) * 1
        return raised(lambda: F.binary_cross_entropy(x, torch.ones(2))), x

    assert program()[0]
    check(program, expect="launches")
