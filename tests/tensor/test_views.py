"""The views of a lazy tensor whose geometry the runtime works out itself."""

import itertools

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import eagerlayout
from tests.lazy import expect_state, pending, plain, same_as_eager
from tests.support import raised

BASES = {
    "whole": lambda x: x,
    "sliced": lambda x: x[1:, ::2],
    "expanded": lambda x: x[:, :1].expand(-1, 3, -1, -1),
    "with odd unit strides": lambda x: x[:1, 2:3].transpose(0, 2),
    "matrix": lambda x: x[0, 1],
    "vector": lambda x: x[0, 1, :, 2],
    "number": lambda x: x[0, 1, 2, 3],
    "empty": lambda x: x[:, :0],
}


def views_of(x):
    dims = range(-5, 5)
    shapes = [
        (),
        (-1,),
        (1,),
        (2, -1),
        (-1, 1, 4),
        (1, -1, 4, 1, 4),
        (-1, -1),
        (-2, 2),
        (7, 3),
        (0, -1),
        x.shape,
    ]
    orders = [
        *itertools.permutations(range(x.dim())),
        (-1, 0, -2, 1),
        (0, 0, 1, 2),
        (3, -1, 0, 1),
        (0, 4),
        (),
    ]
    bounds = [None, -9, -1, 0, 1, 3, 2**63 - 1]
    slices = itertools.product([-5, -1, 0, 1, 4], bounds, bounds, [0, 1, 2])
    yield x.t
    yield from (lambda each=each: torch.ops.aten.slice(x, *each) for each in slices)
    yield from (lambda pair=pair: x.transpose(*pair) for pair in itertools.product(dims, dims))
    yield from (lambda order=order: x.permute(order) for order in orders)
    yield from (lambda shape=shape: x.view(shape) for shape in shapes)
    yield from (lambda shape=shape: torch.ops.aten._unsafe_view(x, shape) for shape in shapes)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("base", BASES)
def test_geometry_aliasing_and_errors_are_eagers(forced, base, context):
    @context()
    def program():
        x = BASES[base](pending("cpu"))
        views = [raised(view) or expect_state(view(), "pending") for view in views_of(x)]
        return x, views, [view.is_inference() for view in views if isinstance(view, torch.Tensor)]

    same_as_eager(program)


def test_they_call_no_other_op(forced):
    x = plain("cpu")
    with eagerlayout.enable():
        y = x * 2
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            y.permute(0, 1, 3, 2).transpose(2, 3).view(2, -1).t()[1:3]
    names = [event.name for event in profiler.events()]
    assert names == ["aten::permute", "aten::transpose", "aten::view", "aten::t", "aten::slice"]
