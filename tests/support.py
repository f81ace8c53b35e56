"""Runs a program in stock eager and inside `eagerlayout.enable()`, and compares all that it can see."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils import _pytree

import eagerlayout
from eagerlayout.runtime import process

EXACT = {"rtol": 0, "atol": 0}
CLOSE = {"rtol": 1e-4, "atol": 1e-4}
LOOSE = {"rtol": 2e-3, "atol": 2e-3}
HALF = {"rtol": 3e-2, "atol": 3e-2}

on_every_backend = pytest.mark.parametrize(
    "device", ["cpu", "cpp", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def state_of(tensor):
    """ "plain", "pending", "hidden", or "stored" for a lazy tensor in eager's layout."""
    return process.start().extension.state_of(tensor)


def _aliasing(tensors):
    first_with = {}
    return [first_with.setdefault(tensor.untyped_storage()._cdata, i) for i, tensor in enumerate(tensors)]


def assert_same(got, want, **tolerance):
    """Equal structure, types, dtypes, strides, offsets and aliasing, and values within a tolerance."""
    (got, got_structure), (want, want_structure) = _pytree.tree_flatten(got), _pytree.tree_flatten(want)
    assert got_structure == want_structure
    strided = []
    for position, (mine, stock) in enumerate(zip(got, want, strict=True)):
        where = f"result {position}"
        assert type(mine) is type(stock), where
        if not isinstance(stock, torch.Tensor | float):
            assert mine == stock, where
            continue
        if isinstance(stock, torch.Tensor) and stock.layout == torch.strided and not stock.is_nested:
            seen = [(t.shape, t.stride(), t.storage_offset(), t.requires_grad) for t in (mine, stock)]
            assert seen[0] == seen[1], f"{where}: {seen[0]}, but in eager {seen[1]}"
            strided.append((mine, stock))
        torch.testing.assert_close(
            mine, stock, equal_nan=True, msg=lambda text, w=where: f"{w}: {text}", **tolerance
        )
    assert _aliasing([mine for mine, _ in strided]) == _aliasing([stock for _, stock in strided])


def check(program, *, expect, tolerance=None, repeats=2, seed=0, **options):
    """Asserts that `program()` gives eager's results, cold and warm, and that the optimisation happened.

    `expect` holds a test for each counter of the last run: a number for equality, or a predicate. A counter's
    name alone asks that it is above zero. Returns the counters.
    """
    torch.manual_seed(seed)
    want = program()
    for _ in range(repeats):
        torch.manual_seed(seed)
        eagerlayout.reset_stats()
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message="eagerlayout")
            with eagerlayout.enable(**options):
                got = program()
        stats = eagerlayout.stats()
        assert_same(got, want, **(tolerance or {}))
    tests = {expect: bool} if isinstance(expect, str) else expect
    assert tests, "stock eager would pass a check that expects nothing"
    for name, test in tests.items():
        count = getattr(stats, name)
        assert test(count) if callable(test) else count == test, f"{name} is {count} in {stats}"
    return stats


def on_another_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def raised(function):
    """The type and first line of the exception that `function` raises, or None."""
    try:
        function()
    except Exception as error:
        return type(error).__name__, str(error).splitlines()[0]
    return None
