import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.support import CLOSE, EXACT, HALF, check, on_every_backend

REDUCTIONS = {
    "sum": torch.sum,
    "mean": torch.mean,
    "amax": torch.amax,
    "amin": torch.amin,
    "var": torch.var,
    "std_mean": lambda x, dim, keepdim: torch.std_mean(x, dim, keepdim=keepdim, correction=0),
}
# Persistent rows, looped rows, split rows, columns, split columns, short columns, and several loops in each
# group.
CASES = [
    ((37, 50), (1,)),
    ((3, 9001), (1,)),
    ((2, 40003), (1,)),
    ((50, 37), (0,)),
    ((1203, 24), (0,)),
    ((16, 3, 8192), (1,)),
    ((5, 6, 7, 8), (0, 2)),
    ((9, 16, 10, 12), (0, 2, 3)),
    ((70, 300), (0, 1)),
    ((4, 1, 6), (1, 2)),
]


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize(("shape", "dims"), CASES)
def test_reduction_fuses_with_its_producer_and_consumer(name, shape, dims, device):
    x = torch.randn(shape, device=device)

    def program():
        result = REDUCTIONS[name]((x * 2).abs(), dims, keepdim=len(shape) == 2)
        return result if name == "std_mean" else result + 1

    check(
        program, expect={"launches": lambda count: 1 <= count <= 2, "replays": 0}, tolerance=CLOSE, repeats=1
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
@on_every_backend
def test_other_float_dtypes(dtype, device):
    x = torch.randn(600, 40, device=device).to(dtype)
    check(
        lambda: (
            x.sum(0),
            x.mean(1),
            x.var(0),
            x.max(),
            x.sum(1, dtype=torch.promote_types(dtype, torch.float32)),
        ),
        expect={"launches": 3, "replays": 0},
        tolerance={"rtol": 1e-12, "atol": 1e-12} if dtype == torch.float64 else HALF,
    )


@on_every_backend
def test_integers_and_booleans_are_exact(device):
    x = torch.randint(-(2**40), 2**40, (600, 40), device=device)
    check(
        lambda: (x.sum(0), (x > 0).sum(), x.amax(1), x.int().amin(0), x.int().sum(1)),
        expect={"launches": 3, "replays": 0},
        tolerance=EXACT,
    )


@on_every_backend
def test_nan_and_infinity(device):
    x = torch.randn(600, 40, device=device)
    x[3, 0], x[599, 1], x[5, 2], x[6, 2] = float("nan"), float("inf"), float("inf"), float("-inf")
    x[:, 3] = float("-inf")
    check(
        lambda: [f(x, dim) for f in (torch.sum, torch.amax, torch.amin, torch.var) for dim in (0, 1)],
        expect="launches",
        tolerance=CLOSE,
    )


@pytest.mark.parametrize(("shape", "dim"), [((8, 500), 1), ((2, 9000), 1), ((5000, 8), 0)])
@on_every_backend
def test_variance_survives_a_large_mean(shape, dim, device):
    x = torch.randn(shape, device=device) + 1e4
    check(lambda: x.var(dim), expect={"launches": 1}, tolerance={"rtol": 2e-3, "atol": 0})


def test_split_reduction_is_reproducible(device):
    x = torch.randn(20000 if device == "cuda" else 2000, 64, device=device)
    check(
        lambda: [torch.equal(x.sum(0).roll(1), x.sum(0).roll(1)) for _ in range(5)], expect={"launches": 10}
    )


@on_every_backend
@pytest.mark.parametrize("order", [1, 2, math.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_vector_norm(order, dtype, device):
    x = torch.randn(6, 40, 50, device=device).to(dtype)
    x[0, 0, 0], x[1, 1, 1], x[2, 2] = math.nan, -math.inf, 0
    tolerance = CLOSE if dtype == torch.float32 else HALF
    check(lambda: F.normalize(x * 2, order, -1), expect={"launches": 1}, tolerance=tolerance, repeats=1)
    across = partial(torch.linalg.vector_norm, x, order, (0, 1), dtype=torch.float32)
    check(across, expect={"launches": 1}, tolerance=CLOSE, repeats=1)


def test_norms_that_eager_computes_in_its_own_way(forced):
    huge, x = torch.full((8, 1), -1e30), torch.randn(8, 8)
    check(lambda: huge.norm(dim=1), expect="replays", tolerance=EXACT)
    check(lambda: (x.norm(3), x.norm(0)), expect={"replays": 0}, tolerance=EXACT)
