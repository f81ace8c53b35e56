"""Views of lazy tensors that are made at the top of the dispatcher are views to autograd as eager's are."""

import contextlib

import pytest
import torch
from torch.autograd import forward_ad
from torch.profiler import ProfilerActivity, profile

import eagerlayout
from tests.support import EXACT, check, raised

VIEWS = {
    "view": lambda x: x.view(-1, 1, 4),
    "reshape": lambda x: x.reshape(4, 6),
    "transpose": lambda x: x.transpose(-1, 0),
    "unsafe view": lambda x: torch.ops.aten._unsafe_view(x, (6, 4)),
    "t": lambda x: x[0].t(),
    "permute": lambda x: x.permute(-1, 0, 1),
    "unsqueeze": lambda x: x.transpose(0, 1).unsqueeze(1).unsqueeze(-1).unsqueeze(0),
    "expand": lambda x: x[:, :1].expand(-1, 5, 4),
    "select": lambda x: x[:, -2, 1],
    "slice": lambda x: x[-9:, 1:, -3:99:2],
    "slice without bounds": lambda x: torch.ops.aten.slice(x, -1, None, None, 3),
    "empty slice": lambda x: x[:, 2:1],
    "a chain": lambda x: x[1].transpose(0, 1).view(2, 2, 3).transpose(1, 1),
    "a copy": lambda x: x.transpose(0, 1).reshape(-1),
}
each_view = pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
CONTEXTS = [torch.enable_grad, torch.no_grad, torch.inference_mode]


@each_view
@pytest.mark.parametrize("made_under", CONTEXTS)
@pytest.mark.parametrize("viewed_under", CONTEXTS)
def test_a_view_knows_its_base_and_refuses_what_eagers_does(device, view, made_under, viewed_under):
    x = torch.randn(2, 3, 4, device=device, requires_grad=True)

    def program():
        with made_under():
            base = x * 2
        with viewed_under():
            y = view(base)
        seen = [y._base is base, y.is_inference(), y.requires_grad, type(y.grad_fn).__name__]
        error = raised(lambda: y.mul_(x[0, 0, 0]))
        if error:
            return seen, error, base.detach() * 2
        return seen, base, y, base.requires_grad and torch.autograd.grad(base[1, 1].sum(), x)

    check(program, expect="launches")


@each_view
@pytest.mark.parametrize(
    "context", [contextlib.nullcontext, lambda: torch.autograd._force_original_view_tracking(True)]
)
def test_derivatives_in_both_directions(device, view, context):
    x = torch.randn(2, 3, 4, device=device).mul(4).round().requires_grad_()

    def program():
        with context():
            base = x * 2
            y = view(base)
            gradient = torch.autograd.grad(y, x, y.detach(), retain_graph=True)
            base.mul_(2)
            rebuilt = type(y.grad_fn).__name__
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(view(forward_ad.make_dual(x.detach(), x.detach()) * 2)).tangent
        return gradient, rebuilt, tangent

    check(program, expect="launches", tolerance=EXACT)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.view(5),
        lambda x: x.view(-1, -1),
        lambda x: x.reshape(-2, 3),
        lambda x: x.transpose(0, 1).view(-1),
        lambda x: x.transpose(0, 2),
        lambda x: x.transpose(-3, 0),
        lambda x: x.permute(0, -2),
        lambda x: x.permute(0),
        lambda x: x.unsqueeze(3),
        lambda x: x.expand(2, 4),
        lambda x: x[:1].expand(-2, 3),
        lambda x: x.select(1, 3),
        lambda x: x.select(2, 0),
        lambda x: x[0, 0].select(0, 0),
        lambda x: torch.ops.aten.slice(x, 0, 0, 2, 0),
        lambda x: x[None].t(),
    ],
)
def test_errors_are_eagers(device, view):
    x = torch.randn(2, 3, device=device)
    check(lambda: (x * 3, raised(lambda: view(x * 2))), expect="launches")


def test_reshape_dispatches_no_view(device):
    x = torch.randn(2, 3, device=device, requires_grad=True)
    with eagerlayout.enable():
        y = x * 2
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            y.reshape(-1)
    assert [event.name for event in profiler.events() if event.name.startswith("aten::")] == ["aten::reshape"]


@pytest.mark.filterwarnings("ignore:.*Overriding a previously registered kernel")
def test_the_programs_own_kernel_for_a_view_runs(forced, aten_library):
    x = torch.randn(2, 3)
    aten_library.impl("transpose.int", lambda tensor, *dims: tensor + 1, "AutogradCPU")
    check(lambda: (x * 2).transpose(0, 1), expect="replays")
