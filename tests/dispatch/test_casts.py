"""Autocast's casts have no nodes of their own in autograd's graph, and its cache works as ever."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import graph

import eagerlayout
from tests.autograd_graphs import nodes_of, whole_numbers
from tests.support import EXACT, HALF, check

CAST = "ToCopyBackward0"
LAYERS = {
    "linear": (F.linear, [(2, 3, 8), (5, 8), (5,)]),
    "addmm": (torch.addmm, [(5,), (3, 8), (8, 5)]),
    "conv1d": (F.conv1d, [(2, 3, 4), (5, 3, 3), (5,)]),
    "conv2d": (F.conv2d, [(2, 3, 4, 4), (5, 3, 3, 3), (5,)]),
    "conv3d": (F.conv3d, [(2, 3, 2, 2, 2), (5, 3, 1, 1, 1), (5,)]),
}


def leaves_of(name, device):
    return [whole_numbers(shape, device).requires_grad_() for shape in LAYERS[name][1]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layers_node_leads_straight_to_its_arguments(device, without_onednn, name, dtype):
    leaves = leaves_of(name, device)

    def forward():
        with torch.autocast(device, dtype):
            return LAYERS[name][0](leaves[0] * 2, *leaves[1:])

    def program():
        y = forward()
        return y, torch.autograd.grad(y.sum(), leaves)

    check(program, expect="launches", tolerance=EXACT)
    with eagerlayout.enable():
        assert CAST not in nodes_of(forward())
    assert nodes_of(forward()).count(CAST) == 3


@pytest.mark.parametrize(
    "op",
    [
        lambda x: F.layer_norm(x, (8,)),
        lambda x: F.group_norm(x, 2),
        lambda x: x.softmax(-1, torch.float32),
        lambda x: x.log_softmax(-1, torch.float32),
    ],
    ids=["layer_norm", "group_norm", "softmax", "log_softmax"],
)
def test_casts_to_float32_go_too(device, op):
    x, gradient = torch.randn(2, 2, 4, 8, device=device, dtype=torch.bfloat16)
    x.requires_grad_()

    def forward():
        with torch.autocast(device, torch.bfloat16):
            return op(x * 2)

    check(lambda: torch.autograd.grad((forward() * gradient).sum(), x), expect="launches", tolerance=HALF)
    with eagerlayout.enable():
        assert CAST not in nodes_of(forward())


@pytest.mark.parametrize("name", ["addmm", "conv2d"])
def test_second_derivatives(device, without_onednn, name):
    leaves = leaves_of(name, device)

    def program():
        with torch.autocast(device, torch.bfloat16):
            y = LAYERS[name][0](leaves[0] * 2, *leaves[1:])
        gradients = torch.autograd.grad(y.sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(each.sum() for each in gradients) + y.sum(), leaves)

    check(program, expect="launches", tolerance=EXACT)


@pytest.mark.parametrize("name", LAYERS)
def test_a_weight_is_cast_once_in_a_region(device, without_onednn, name):
    leaves = leaves_of(name, device)

    def program():
        saved, calls = [], []
        hook = leaves[1].register_hook(calls.append)
        with (
            torch.autocast(device, torch.bfloat16),
            graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor),
        ):
            loss = sum(LAYERS[name][0](*leaves).sum() for _ in range(3))
        gradients = torch.autograd.grad(loss, leaves)
        hook.remove()
        return gradients, len(calls), len({tensor.untyped_storage()._cdata for tensor in saved})

    check(program, expect="launches", tolerance=EXACT)
    assert program()[1:] == (1, 2)


def test_a_cast_that_the_program_made_keeps_its_node(device):
    x, weight, _ = leaves_of("linear", device)

    def program():
        cast = weight.bfloat16()
        with torch.autocast(device, torch.bfloat16):
            return torch.autograd.grad(F.linear(x * 2, cast).sum(), [cast, weight])

    check(program, expect="launches", tolerance=EXACT)


@pytest.mark.parametrize("grad_dtype", [None, torch.float64])
def test_a_leaf_with_its_own_gradient_dtype(device, grad_dtype):
    x, weight, _ = leaves_of("linear", device)
    weight.grad_dtype = grad_dtype

    def program():
        with torch.autocast(device, torch.bfloat16):
            y = F.linear(x * 2, weight)
        return torch.autograd.grad(y.sum(), weight)

    check(program, expect="launches", tolerance=EXACT)
