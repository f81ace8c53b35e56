"""Calls with nothing to gain run with the mode off from the top of the dispatcher, and no others do."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import eagerlayout
from tests.idle_mode import IdleMode
from tests.networks import conv_and_norm, images
from tests.support import CLOSE, check, raised, state_of

AFTER_AUTOGRAD = torch._C._after_autograd_keyset


@pytest.fixture
def modes_seen(aten_library):
    """How many modes were on as each `bmm` reached autograd."""
    seen = []

    def spy(keys, left, right):
        seen.append(torch._C._len_torch_dispatch_stack())
        return torch.ops.aten.bmm.default.redispatch(keys & AFTER_AUTOGRAD, left, right)

    aten_library.impl("bmm", spy, "AutogradCPU", with_keyset=True)
    return seen


def test_plain_tensors_without_grad_bypass_the_interceptor(modes_seen):
    x, weight = torch.randn(1, 2, 2), torch.randn(1, 2, 2, requires_grad=True)
    with eagerlayout.enable():
        x.bmm(x)
        with torch.no_grad():
            x.bmm(weight)
        assert torch._C._len_torch_dispatch_stack() == 1
    assert modes_seen == [0, 0]


def test_grad_and_other_modes_keep_the_interceptor(modes_seen):
    x, weight = torch.randn(1, 2, 2), torch.randn(1, 2, 2, requires_grad=True)
    with eagerlayout.enable():
        x.bmm(weight)
        with IdleMode():
            x.bmm(x)
    assert modes_seen[:2] == [1, 2]


def test_deferral_keeps_the_interceptor(forced):
    x = torch.randn(4)
    with eagerlayout.enable():
        assert state_of(x.view(2, 2).t() * 2) == "pending"


def test_the_mode_is_back_after_an_error():
    x = torch.randn(2, 3)
    errors = [raised(lambda: x.mm(x)), raised(lambda: x.view(5))]
    with eagerlayout.enable():
        assert [raised(lambda: x.mm(x)), raised(lambda: x.view(5))] == errors
        assert torch._C._len_torch_dispatch_stack() == 1


@torch.no_grad()
def test_a_write_through_a_view_of_a_folded_weight_is_seen():
    def program():
        with eagerlayout.disable():
            model, x = conv_and_norm(), images(size=64)
        before = model(x).mean().item()
        model[0].weight.detach().view(-1)[1:].mul_(2)
        return before, model(x)

    check(program, expect={"folds": 2}, tolerance=CLOSE)


def test_an_activation_in_place_on_a_linear_layers_result_calls_no_python():
    x, weight = torch.randn(2, 3), torch.randn(4, 3, requires_grad=True)
    check(lambda: torch.autograd.grad(F.linear(x, weight).relu_().sum(), weight), expect={"python_calls": 0})


@pytest.mark.filterwarnings("ignore:.*Overriding a previously registered kernel")
def test_the_programs_own_autograd_kernel_runs_without_grad(forced, aten_library):
    x = torch.randn(3, 3)
    aten_library.impl("mm", lambda a, b: a - b, "AutogradCPU")
    check(torch.no_grad()(lambda: (x + 1).mm(x)), expect="replays")


def test_forward_derivatives_pass_ops_that_need_no_grad(forced):
    x = torch.randn(3, 3)

    @torch.no_grad()
    def program():
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, x + 1)
            return tuple(forward_ad.unpack_dual(((x * dual + x) @ dual).double()))

    check(program, expect="replays")
