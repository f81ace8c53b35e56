"""A backward pass stays on the calling thread only if none of the program's code runs in it."""

import threading
import weakref

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import eagerlayout
from tests.processes import run_python
from tests.support import CLOSE, check, raised

BACKENDS = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


@pytest.fixture
def stayed(device, aten_library):
    """For each `flip` in a backward pass, whether the pass was kept on the test's thread."""
    seen, caller = [], threading.get_ident()

    def spy(keys, tensor, dims):
        if torch._C._current_graph_task_id() >= 0:
            seen.append(not torch.autograd.is_multithreading_enabled())
            assert (threading.get_ident() == caller) == (seen[-1] or device == "cpu")
        return torch.ops.aten.flip.default.redispatch(keys & BACKENDS, tensor, dims)

    aten_library.impl("flip", spy, "BackendSelect", with_keyset=True)
    return seen


@pytest.fixture
def leaf(device):
    return torch.randn(4, 3, device=device, requires_grad=True)


def loss_of(value):
    return value.flip(0).square().sum()


def written_through_a_view(x):
    y = x * 2
    y[1:].relu_()
    return y


def with_retained_grad(x):
    y = x * 2
    y.retain_grad()
    return y


@pytest.mark.parametrize(
    "forward",
    [torch.sin, written_through_a_view, with_retained_grad, lambda x: torch.empty_like(x).copy_(x)],
    ids=["an op", "a write through a view", "retain_grad", "copy_"],
)
def test_built_in_nodes_stay(stayed, leaf, forward):
    def program():
        leaf.grad = None
        loss_of(forward(leaf)).backward()
        return leaf.grad, torch.autograd.grad(loss_of(forward(leaf)), leaf)

    check(program, expect="launches", tolerance=CLOSE, repeats=1)
    assert stayed == [False, False, True, True]
    assert torch.autograd.is_multithreading_enabled()


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, in_place):
        if in_place:
            ctx.mark_dirty(x)
        return x.mul_(2) if in_place else x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2, None


def function_on_a_view(x):
    y = x * 2
    Doubled.apply(y[1:], True)
    return y


def after(register):
    def forward(x):
        y = x * 2
        register(x, y)
        return y

    return forward


def under(context):
    def forward(x):
        with context():
            return x.sin()

    return forward


def on_another_thread(x):
    results = []

    def work():
        # So that the node's number is later than any of the caller's.
        while torch.autograd._get_sequence_nr() <= latest:
            x.t()
        results.append(x.sin())

    latest, thread = torch.autograd._get_sequence_nr(), threading.Thread(target=work)
    thread.start()
    thread.join()
    return results[0]


def hooked_saves():
    return torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), lambda t: t)


PROGRAMS_CODE = {
    "a custom function": lambda x: Doubled.apply(x, False),
    "a custom function that writes a view": function_on_a_view,
    "a tensor's hook": after(lambda x, y: y.register_hook(lambda grad: None)),
    "a leaf's hook": after(lambda x, y: x.register_hook(lambda grad: None)),
    "a hook after accumulation": after(lambda x, y: x.register_post_accumulate_grad_hook(lambda x: None)),
    "a hook before a node": after(lambda x, y: y.grad_fn.register_prehook(lambda grads: None)),
    "a hook after a node": after(lambda x, y: y.grad_fn.register_hook(lambda *grads: None)),
    "saved tensors' hooks": under(hooked_saves),
    "a checkpoint": lambda x: checkpoint(torch.sin, x, use_reentrant=False),
    "a reentrant checkpoint": lambda x: checkpoint(lambda x: x.flip(1), x, use_reentrant=True),
    "nodes made out of sight": under(eagerlayout.disable),
    "another thread's nodes": on_another_thread,
}


@pytest.mark.parametrize("forward", PROGRAMS_CODE.values(), ids=PROGRAMS_CODE)
def test_a_graph_that_may_hold_the_programs_code_goes_as_in_eager(stayed, leaf, forward):
    with eagerlayout.enable():
        loss_of(forward(leaf)).backward()
        assert stayed and not any(stayed)
        loss_of(leaf.detach().requires_grad_()).backward()
    assert stayed[-1]


def test_a_saved_subclass_goes_as_in_eager(stayed, leaf):
    factor = TwoTensor(leaf.detach(), leaf.detach())
    with eagerlayout.enable():
        y = leaf * 2
        y.mul_(factor.a)
        loss_of(y).backward()
        y = leaf * 2
        # The interceptor cannot tell which node it goes to.
        factor.neg()
        loss_of(y).backward()
    assert stayed == [True, False]


def test_both_directions_must_be_in_one_block(stayed, leaf):
    with hooked_saves():
        early = leaf.sin()
    with eagerlayout.enable():
        loss_of(early).backward()
        late = loss_of(leaf)
    late.backward()
    assert stayed == [False, False]


def test_a_pass_that_creates_a_graph_goes_as_in_eager(stayed, leaf):
    with eagerlayout.enable():
        torch.autograd.grad(loss_of(leaf), leaf, create_graph=True)
    assert stayed == [False]


def test_a_pass_that_stops_short_of_the_leaves_goes_as_in_eager(stayed, leaf):
    with eagerlayout.enable():
        middle = leaf.sin()
        torch.autograd.grad(loss_of(middle), middle)
    assert stayed == [False]


def test_the_programs_own_choice_stands(stayed, leaf):
    with eagerlayout.enable(), torch.autograd.set_multithreading_enabled(False):
        loss_of(leaf).backward()
        assert not torch.autograd.is_multithreading_enabled()
    assert stayed == [True]


def test_a_pass_that_fails_raises_eagers_error_and_frees_its_activations(stayed, leaf):
    def fail():
        activation = torch.ones_like(leaf)
        watched, waiting, spoiled = weakref.ref(activation), leaf * activation, leaf.exp()
        loss = loss_of(waiting + spoiled)
        spoiled.detach().zero_()
        return watched, raised(loss.backward)[0]

    with eagerlayout.enable():
        watched, error = fail()
        assert (watched(), error) == (None, "RuntimeError")
    assert stayed == [True]
    assert torch.autograd.is_multithreading_enabled()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_work_on_two_devices_goes_as_in_eager(stayed, leaf):
    with eagerlayout.enable():
        loss_of(leaf.cpu().sin().cuda()).backward()
    assert stayed == [False]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_pass_on_a_side_stream_stays(stayed, leaf):
    torch.cuda.synchronize()
    with eagerlayout.enable(), torch.cuda.stream(torch.cuda.Stream()):
        loss_of(leaf).backward()
    assert stayed == [True]


@pytest.mark.gpu
def test_a_capture_runs_on_the_thread_that_its_warm_up_set_up():
    script = """
        import torch, eagerlayout

        x, weight = torch.randn(8, 8, device="cuda"), torch.randn(8, 8, device="cuda", requires_grad=True)

        def gradient():
            return torch.autograd.grad((x @ weight).sin().sum(), weight)[0]

        with eagerlayout.enable():
            want = gradient()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            got = gradient()
        graph.replay()
        torch.testing.assert_close(got, want)
        assert eagerlayout.stats().fused_ops or eagerlayout.stats().replays
    """
    run_python(script)
