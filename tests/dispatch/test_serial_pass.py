"""A pass with none of the program's code in it runs as one node of the engine, with the engine's results."""

import contextlib
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

import eagerlayout
from tests.support import CLOSE, EXACT, check, raised

BACKENDS = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


@pytest.fixture
def on_flip(aten_library):
    """Functions to call at each `flip` in a backward pass."""
    functions = []

    def spy(keys, tensor, dims):
        if torch._C._current_graph_task_id() >= 0:
            for function in functions:
                function()
        return torch.ops.aten.flip.default.redispatch(keys & BACKENDS, tensor, dims)

    aten_library.impl("flip", spy, "BackendSelect", with_keyset=True)
    return functions


@pytest.fixture
def serial(on_flip):
    """For each `flip` in a backward pass, whether the pass was serial."""
    seen = []
    on_flip.append(lambda: seen.append(torch._C._current_autograd_node().name() == "SerialPass"))
    return seen


def shared_at_several_depths(x, w):
    # In bfloat16 the order of the sums shows in their bits.
    y = x = x.bfloat16()
    for factor in (0.3, 7.1, -1.9, 0.011):
        y = y * factor + x * w.bfloat16()
    return y + x.t().contiguous().t()


def partly_unused(x, w):
    first, _, third = (x * w).unbind(1)
    return first * third


def written_through_a_view(x, w):
    y = x * 2
    y[1:].mul_(w[1:])
    return y


def sparse_and_dense(x, w):
    rows = torch.tensor([0, 2, 0, 1], device=x.device)
    return F.embedding(rows, w, sparse=True) * x * w + F.embedding(rows, w, sparse=True)


@pytest.mark.parametrize(
    "forward", [shared_at_several_depths, partly_unused, written_through_a_view, sparse_and_dense]
)
def test_gradients_are_eagers_bit_for_bit(device, serial, forward):
    values = torch.randn(2, 4, 3, device=device)

    def program():
        leaves = [each.clone().requires_grad_() for each in values]
        middle = forward(*leaves)
        middle.retain_grad()
        y = middle.flip(0)
        y.backward(y.detach(), retain_graph=True)
        y.backward(torch.ones_like(y))
        return middle.grad, [leaf.grad for leaf in leaves], raised(lambda: y.backward(torch.ones_like(y)))

    check(program, expect="launches", tolerance=EXACT, repeats=1, exact=True)
    assert serial[:4] == [False, False, False, True]


def test_the_cpu_needs_no_deferral_for_it(serial):
    x = torch.randn(3, requires_grad=True)
    with eagerlayout.enable():
        x.flip(0).square().sum().backward()
    assert serial == [True]
    assert torch.equal(x.grad, 2 * x)


def test_it_starts_at_any_output_of_a_node(device, serial):
    def program():
        x = torch.arange(3.0, device=device, requires_grad=True)
        (x.flip(0) * 2).unbind()[2].backward()
        return x.grad

    check(program, expect="launches", repeats=1)
    assert serial == [False, True]


def test_saved_tensors_are_freed_as_it_goes(device, on_flip, serial):
    x, alive = torch.randn(3, device=device, requires_grad=True), []
    with eagerlayout.enable():
        factor = torch.rand_like(x)
        watched, loss = weakref.ref(factor), (x.flip(0) * factor).sum()
        del factor
        on_flip.append(lambda: alive.append(watched() is not None))
        loss.backward()
    assert (serial, alive) == ([True], [False])


def test_a_write_to_a_saved_tensor_raises_eagers_error(device, serial):
    def program():
        y = torch.ones(3, device=device, requires_grad=True).exp()
        loss = y.flip(0).sum()
        y.detach().zero_()
        return raised(loss.backward)

    check(program, expect="launches", repeats=1)
    assert serial == [False, True]


def test_a_failing_pass_has_reached_the_same_leaves(device, serial):
    def program():
        x, weight, bias = (torch.ones(4, device=device, requires_grad=True) for _ in range(3))
        y = (torch.addcmul(x, weight, bias) * 2).flip(0)
        with torch.inference_mode():
            y.backward(torch.ones_like(y), retain_graph=True)
        with pytest.raises(RuntimeError, match="inference tensor"):
            y.backward(torch.ones_like(y))
        return [each.grad.tolist() for each in (x, weight, bias)]

    assert eagerlayout.enable(program)() == program()
    assert eagerlayout.stats().replays + eagerlayout.stats().launches > 0
    # The failing pass is each run's second.
    assert serial[1::2] == [True, False]


def test_the_backward_of_indexing_still_skips_its_check(device, aten_library, serial):
    table, unsafe = torch.randn(5, 3, device=device, requires_grad=True), []
    put = torch.ops.aten._index_put_impl_.default

    def spy(keys, *arguments):
        unsafe.append(arguments[4:] == (True,))
        return put.redispatch(keys & BACKENDS, *arguments)

    aten_library.impl("_index_put_impl_", spy, "BackendSelect", with_keyset=True)
    with eagerlayout.enable():
        table[torch.tensor([4, 0], device=device)].flip(0).sum().backward()
    assert (serial, unsafe) == ([True], [True])


@pytest.mark.parametrize(
    ("context", "backward"),
    [
        (contextlib.nullcontext, lambda y, x: torch.autograd.backward([y, y * 2])),
        (contextlib.nullcontext, lambda y, x: y.backward(inputs=[x])),
        (lambda: torch.autograd.set_detect_anomaly(True), lambda y, x: y.backward()),
        (lambda: profile(activities=[ProfilerActivity.CPU]), lambda y, x: y.backward()),
        (contextlib.nullcontext, lambda y, x: (y.register_hook(lambda grad: None), y.backward())),
    ],
    ids=["two roots", "inputs", "anomaly mode", "a profiler", "a hook"],
)
def test_other_passes_are_the_engines(device, serial, context, backward):
    def program():
        x = torch.arange(3.0, device=device, requires_grad=True)
        with context():
            backward(x.flip(0).square().sum(), x)
        return x.grad

    check(program, expect="launches", tolerance=CLOSE, repeats=1)
    assert serial == [False, False]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_node_from_another_stream_is_the_engines(device, serial):
    x, side = torch.randn(3, device=device, requires_grad=True), torch.cuda.Stream()
    torch.cuda.synchronize()
    with eagerlayout.enable():
        with torch.cuda.stream(side):
            y = x.flip(0)
        torch.cuda.current_stream().wait_stream(side)
        y.square().sum().backward()
    assert serial == [False]
    torch.testing.assert_close(x.grad, 2 * x.detach())
