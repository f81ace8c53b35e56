"""Folded weights and backend epilogues keep special values, and lose no more precision than eager does."""

import copy

import pytest
import torch

import eagerlayout
from tests.networks import conv, conv_and_norm, images, photographs, pretrained_resnet18
from tests.support import CLOSE, HALF, check

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SPECIAL = [float("nan"), float("inf"), float("-inf")]


def positive_block(device, dtype, kind):
    """Its weights are positive, so that an infinite pixel gives an infinity and no NaN."""
    block = conv_and_norm(device) if kind == "norm" else conv(device)
    next(block.parameters()).abs_()
    return block.to(dtype)


def with_special_values(tensor):
    for position, value in enumerate(SPECIAL):
        tensor[0, position, 3 * position, 3 * position] = value
    return tensor


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", ["bias", "norm"])
@pytest.mark.parametrize("source", ["input", "input with a residual", "residual"])
@torch.no_grad()
def test_nan_and_infinity_survive_the_relu(device, source, kind, dtype):
    block = positive_block(device, dtype, kind)
    x, residual = images(device, dtype=dtype), images(device, dtype=dtype)
    with_special_values(residual if source == "residual" else x)

    def program():
        return (block(x) if source == "input" else block(x) + residual).relu()

    expect = {"hidden_convs": 1, "folds": int(kind == "norm")}
    check(program, expect=expect, tolerance=CLOSE if dtype == torch.float32 else {**HALF, "atol": 0.1})
    assert program().isnan().any() and program().isinf().any()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@torch.no_grad()
def test_nan_and_infinity_in_the_bias_survive_the_relu(device, dtype):
    layer, x = conv(device, dtype=dtype), images(device, dtype=dtype)
    layer.bias[:3] = torch.tensor(SPECIAL)
    check(lambda: layer(x).relu(), expect="hidden_convs", tolerance=CLOSE if dtype == torch.float32 else HALF)


@pytest.mark.parametrize("precision", ["float32", "autocast", "bfloat16"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_pretrained_error_is_at_most_twice_eagers(device, precision):
    model, x = pretrained_resnet18().to(device), photographs(128).to(device)
    exact = copy.deepcopy(model).double()(x.double())
    if precision == "bfloat16":
        model, x = model.bfloat16(), x.bfloat16()

    def error():
        with torch.autocast(device, torch.bfloat16, enabled=precision == "autocast"):
            scores = model(x)
        return (scores - exact).norm().item()

    stock = error()
    assert eagerlayout.enable(error)() <= 2 * stock
    assert eagerlayout.stats().folds == 20
