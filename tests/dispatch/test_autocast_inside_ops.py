"""Autocast stays on inside an op that it has no rule for, and applies to the ops that its kernel calls."""

import pytest
import torch
import torch.nn.functional as F

import eagerlayout
from tests.support import HALF, check

aten = torch.ops.aten


@pytest.fixture
def autocast(gpu, aten_library):
    """A GPU's autocast. The CPU's is given its rule for `softmax`."""

    def in_float32(self, dim, dtype=None):
        with torch.autocast("cpu", enabled=False):
            return self.softmax(dim, dtype or torch.float32)

    if gpu == "cpu":
        aten_library.impl(aten.softmax.int, in_float32, "AutocastCPU")
    return torch.autocast(gpu, torch.float16)


def safe_softmax(x):
    return torch._safe_softmax(x * 2, -1)


def bias_gradient(x):
    weight, geometry = x.new_ones(4, 4, 1, 1), ([1, 1], [0, 0], [1, 1], False, [0, 0], 1)
    return aten.convolution_backward(x * 2, x, weight, [4], *geometry, [False, False, True])[2]


@pytest.fixture
def image(gpu, without_onednn):
    return torch.randn(2, 4, 3, 3, dtype=torch.float16, device=gpu)


def declined_in(program, expect="fused_ops"):
    """Checks the program against eager, and returns the ops that autocast kept from being optimised."""
    with eagerlayout.explain() as report:
        check(program, expect=expect, tolerance=HALF)
    return {entry.op for entry in report.entries if entry.detail.startswith("autocast applies")}


def test_safe_softmax_is_widened_as_in_eager(autocast, image):
    with autocast:
        assert safe_softmax(image).dtype == torch.float32
        assert declined_in(lambda: safe_softmax(image)) == {"aten::_safe_softmax"}


def test_a_bias_gradient_is_widened_as_in_eager(autocast, image):
    with autocast:
        # The CPU's backend sums it without the dispatcher.
        assert bias_gradient(image).dtype == (torch.float32 if image.is_cuda else torch.float16)
        assert declined_in(lambda: bias_gradient(image)) == {"aten::convolution_backward"}


@pytest.mark.parametrize(
    ("op", "expect"),
    [(safe_softmax, {"fused_ops": lambda count: count > 1}), (bias_gradient, "hidden_convs")],
    ids=["safe_softmax", "bias_gradient"],
)
def test_the_op_stays_optimised_where_autocast_widens_nothing(autocast, image, op, expect):
    wide = image.float()
    assert not declined_in(lambda: op(image), expect)
    with autocast:
        assert not declined_in(lambda: op(wide), expect)


@pytest.mark.parametrize(
    ("op", "name"), [(safe_softmax, "aten::_safe_softmax"), (bias_gradient, "aten::convolution_backward")]
)
def test_a_hook_gets_a_widened_result(autocast, image, op, name):
    def program():
        seen, y = [], image.detach().requires_grad_().sin()
        y.register_hook(lambda gradient: seen.append(op(gradient)))
        with autocast:
            y.backward(image)
        return seen

    is_widened = op is safe_softmax or image.is_cuda
    assert program()[0].dtype == (torch.float32 if is_widened else torch.float16)
    assert declined_in(program) == {name}


def test_a_backward_pass_under_autocast_stays_optimised(autocast, image):
    def program():
        weight, bias = image.new_ones(4, 4, 3, 3).requires_grad_(), image.new_ones(4).requires_grad_()
        with autocast:
            return torch.autograd.grad(F.conv2d(image, weight, bias, padding=1), (weight, bias), image)

    assert not declined_in(program, expect="hidden_convs")
