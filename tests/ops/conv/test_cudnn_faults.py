"""Convolutions for which cuDNN's channels-last kernels are wrong."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import eagerlayout
from tests.support import HALF, assert_same

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("is_deterministic", [False, True], ids=["generated", "library"])
@pytest.mark.parametrize("dims", [2, 3])
def test_filters_that_overhang_a_single_pixel(dims, is_deterministic, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", is_deterministic)
    convolve = getattr(F, f"conv{dims}d")
    for kernel, outputs in itertools.product(itertools.product((1, 3), repeat=dims), (1, 8)):
        x = torch.randn(4, 8, *[1] * dims, device="cuda", dtype=torch.float16)
        weight = torch.randn(outputs, 8, *kernel, device="cuda", dtype=torch.float16) / 4
        padding = [size // 2 for size in kernel]
        with eagerlayout.enable():
            got = convolve(x, weight, padding=padding)
        assert_same(got, convolve(x, weight, padding=padding), **HALF)
    assert eagerlayout.stats().hidden_convs >= 2**dims
