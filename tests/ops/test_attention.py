"""Attention goes to a fused backend if only its mask's layout kept it from one."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import eagerlayout
from tests.support import HALF, check

pytestmark = pytest.mark.gpu

LENGTH = 64


def attend(dtype, fill=None, dropout=0.0, requires_grad=False):
    q, k, v = (torch.randn(2, LENGTH, 4, 32, device="cuda", dtype=dtype).transpose(1, 2) for _ in range(3))
    mask = torch.randn(LENGTH, LENGTH, 4, device="cuda", dtype=dtype)
    if fill is False:
        mask = mask > 0
    if fill is not None:
        mask[3] = mask[:, 5] = fill
    return F.scaled_dot_product_attention(
        q.requires_grad_(requires_grad), k, v, mask.permute(2, 0, 1)[None], dropout
    )


def is_fused(program, **options):
    with eagerlayout.explain() as report, eagerlayout.enable(**options):
        program()
    return any("_attention" in entry.op for entry in report.entries if entry.kind == "library")


@pytest.mark.parametrize(
    "backend", [None, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION], ids=str
)
@pytest.mark.parametrize("fill", [None, False, -torch.inf, "lowest", -1e4], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rows_that_are_masked_in_part_or_in_whole(forced, dtype, fill, backend):
    def program():
        with (
            sdpa_kernel([backend, SDPBackend.MATH], set_priority=True)
            if backend
            else contextlib.nullcontext()
        ):
            return attend(dtype, torch.finfo(dtype).min if fill == "lowest" else fill)

    check(program, expect="launches", tolerance=HALF)
    assert is_fused(program)


def test_what_keeps_the_math_path(forced):
    assert not is_fused(lambda: attend(torch.bfloat16), exact=True)
    assert not is_fused(lambda: attend(torch.bfloat16, dropout=0.1))
    assert not is_fused(lambda: attend(torch.bfloat16, requires_grad=True))
    assert not is_fused(lambda: attend(torch.float32))
