"""Bilinear upsampling, forward and backward."""

import math

import pytest
import torch
import torch.nn.functional as F

import eagerlayout
from tests.support import CLOSE, HALF, check, on_every_backend

AMOUNTS = [
    {"scale_factor": 2},
    {"scale_factor": (8, 3)},
    {"scale_factor": (1.3, 2.7)},
    {"size": (8, 10)},
    {"size": (33, 65)},
]


def check_both_passes(x, grad_for, tolerance, **options):
    grad = grad_for(F.interpolate(x, mode="bilinear", **options))

    def program():
        leaf = x.detach().requires_grad_()
        large = F.interpolate(leaf * 1, mode="bilinear", **options)
        return large, torch.autograd.grad(large, leaf, grad)

    with eagerlayout.explain() as report:
        check(program, expect={"launches": bool, "replays": 0}, tolerance=tolerance, repeats=1)
    assert not [entry for entry in report.entries if entry.kind == "fallback" and "upsample" in entry.op]


@on_every_backend
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_values_and_gradients_are_eagers(device, layout, align_corners):
    x = torch.randn(2, 8, 7, 9, device=device).contiguous(memory_format=layout)
    for amount in AMOUNTS:
        check_both_passes(x, torch.randn_like, CLOSE, align_corners=align_corners, **amount)


@on_every_backend
def test_half_precision(device):
    x = torch.randn(2, 8, 7, 9, device=device, dtype=torch.bfloat16)
    check_both_passes(x, lambda large: torch.randn_like(large) / 4, HALF, scale_factor=2)


@on_every_backend
@pytest.mark.parametrize("align_corners", [False, True])
def test_a_nan_spreads_as_far_as_in_eager(device, align_corners):
    def one_in_each_channel(like):
        """Along the diagonal, from corner to corner."""
        values = torch.randn_like(like)
        for channel in range(like.size(1)):
            values[:, channel, channel % like.size(2), channel % like.size(3)] = math.nan
        return values

    x = one_in_each_channel(torch.empty(1, 24, 5, 5, device=device))
    for size in 10, 15, 17, 20:
        check_both_passes(x, one_in_each_channel, CLOSE, size=size, align_corners=align_corners)
