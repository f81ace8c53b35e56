"""Large float32 matmuls on the CPU, which go to oneDNN."""

import itertools

import pytest
import torch

import eagerlayout
from tests.support import CLOSE, EXACT, assert_same, raised, state_of

ROWS, DEPTH, COLUMNS = 259, 301, 450
pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


def matrix(rows, columns, by_columns=False):
    values = torch.randn(rows, columns) / 4
    return values.T.contiguous().T if by_columns else values


def calls_to_onednn(program, tolerance, **options):
    want = program()
    with eagerlayout.enable(**options), torch.profiler.profile() as profile:
        got = program()
    assert_same(got, want, **tolerance)
    return sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events())


@pytest.mark.parametrize("by_columns", list(itertools.product([False, True], repeat=2)), ids=str)
def test_product_and_gradients_are_eagers(forced, by_columns):
    left, right = matrix(ROWS, DEPTH, by_columns[0]), matrix(DEPTH, COLUMNS, by_columns[1])
    leaves = [each.requires_grad_() for each in (torch.randn(COLUMNS), left, right)]

    def program():
        product = torch.addmm(*leaves)
        return product, torch.autograd.grad(product.sin().sum(), leaves), (left * 2) @ right

    assert calls_to_onednn(program, CLOSE) == 4


def test_special_values_spread_as_in_eager(forced):
    left, right = matrix(ROWS, DEPTH), matrix(DEPTH, COLUMNS)
    left[3, 5], left[7, 9], right[9, :4] = float("nan"), float("inf"), 0
    assert calls_to_onednn(lambda: left @ right, CLOSE) == 1


def test_operands_are_only_read(forced):
    left, right = matrix(ROWS, DEPTH), matrix(DEPTH, COLUMNS)

    def program():
        reader, product = right * 2, left @ right
        assert (state_of(reader) == "pending") == eagerlayout.is_enabled()
        return reader, product

    with eagerlayout.explain() as report:
        assert calls_to_onednn(program, CLOSE) == 1
    assert not [entry for entry in report.entries if entry.kind == "snapshot"]


def test_other_calls_keep_eagers_kernel(forced, monkeypatch):
    left, right, bias = matrix(ROWS, DEPTH), matrix(DEPTH, COLUMNS), torch.randn(COLUMNS)

    def unusual():
        return (
            torch.addmm(bias, left, right, beta=0),
            torch.addmm(bias, left, right, alpha=2),
            torch.addmm(bias.expand(ROWS, -1), left, right),
            left[:8] @ right,
            left.double() @ right.double(),
            left[:1].expand(ROWS, -1) @ right,
            raised(lambda: torch.mm(left, right.T)),
        )

    assert calls_to_onednn(unusual, EXACT) == 0
    assert calls_to_onednn(lambda: left @ right, EXACT, exact=True) == 0
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert calls_to_onednn(lambda: left @ right, EXACT) == 0
