"""Kernels that interleave keep their vector loads."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import eagerlayout
from eagerlayout.runtime import process
from tests.support import EXACT, check, on_every_backend


def interleave(even, odd):
    return torch.stack([even, odd], -1).flatten(-2)


def rotate(x, table):
    sin, cos = table.chunk(2, -1)
    return x * cos + interleave(-x[..., 1::2], x[..., ::2]) * sin


def rotate_by_halves(x, table):
    sin, cos = table[:, :16], table[:, 16:32]
    even, odd = x[..., ::2], x[..., 1::2]
    return interleave(even * cos - odd * sin, even * sin + odd * cos)


# Each takes a tensor of shape (2, 8, 32) and a table of shape (8, 64).
VECTORISED = {
    "rotary": rotate,
    "an angle for each pair": rotate_by_halves,
    "after a class token": lambda x, table: torch.cat([x[:, :1], rotate(x[:, 1:], table[1:])], 1),
    "heads": lambda x, table: rotate(x.transpose(0, 1), table[:2]),
    "signs": lambda x, table: torch.stack([-x[..., 1::2], x[..., ::2]], -1) * table[0, :2],
    "padded pairs": lambda x, _: F.pad(torch.stack([x[..., 1::2], -x[..., ::2]], -1), (0, 0, 4, 0)),
    "a last pair that ends outside": lambda x, _: interleave(*(x.flatten()[:-1][::2] * k for k in (2, 3))),
    "beside a transpose": lambda x, table: rotate(x[0], table) + x[1].reshape(32, 8).t(),
}
NOT_VECTORISED = {
    "unaligned": lambda x, table: rotate(x.flatten()[2:258].view(8, 32), table),
    "odd rows": lambda x, table: rotate(x.flatten()[:264].view(8, 33)[:, :32], table),
    "every fourth": lambda x, _: interleave(x[..., ::4], -x[..., 1::4]),
    "three pairs": lambda x, _: interleave(x[..., 1:6:2], -x[..., :6:2]),
    "gathered": lambda x, table: rotate((x * 2).flip(1), table),
}


def operands(device, dtype):
    return torch.randn(2, 8, 32, device=device).to(dtype), torch.randn(8, 64, device=device)


@on_every_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("name", VECTORISED | NOT_VECTORISED)
def test_values_and_gradients(device, name, dtype):
    x, table = operands(device, dtype)

    def program():
        leaf = x.detach().requires_grad_()
        result = (VECTORISED | NOT_VECTORISED)[name](leaf * 1, table)
        return result, torch.autograd.grad(result, leaf, result.detach())

    check(program, expect={"launches": bool, "replays": 0}, tolerance=EXACT, repeats=1)


def source_for(program):
    """The source of the program's last kernel. That kernel must be new to this process."""
    # A kernel's name lists only its ops, so hide the earlier kernels that may share it.
    new_sources = mock.patch.object(process.start().kernels, "sources", {})
    with new_sources as sources, eagerlayout.explain() as report, eagerlayout.enable():
        program().sinh().tolist()
    (source,) = sources[list(report.kernels)[-1]].values()
    return source


@pytest.mark.parametrize("name", VECTORISED)
def test_whole_pairs_are_loaded(device, name):
    x, table = operands(device, torch.float32)
    assert "_of_pairs(" in source_for(lambda: VECTORISED[name](x, table))


@pytest.mark.parametrize("name", NOT_VECTORISED)
def test_pairs_are_loaded_only_in_aligned_vectors(device, name):
    x, table = operands(device, torch.float32)
    assert "_of_pairs(" not in source_for(lambda: NOT_VECTORISED[name](x, table))


def test_the_gradient_loads_whole_pairs(device):
    x, table = operands(device, torch.float32)
    result = rotate(x.requires_grad_(), table)
    source = source_for(lambda: torch.autograd.grad(result, x, result.detach())[0])
    assert "first_of_pairs(" in source and "second_of_pairs(" in source
