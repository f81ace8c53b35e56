"""A checkpointed region computes the same bits twice, whatever happens between its two runs."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import eagerlayout
from tests.lazy import expect_state
from tests.networks import conv, images
from tests.processes import run_python
from tests.support import state_of


class OwnCheckpoint(torch.autograd.Function):
    """As the libraries for large models write theirs."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.function(x), x, grad)


CHECKPOINTS = {
    "hooks": lambda function, x: checkpoint(function, x, use_reentrant=False),
    "reentrant": lambda function, x: checkpoint(function, x, use_reentrant=True),
    "a library's own": OwnCheckpoint.apply,
}


@pytest.mark.parametrize("between", ["nothing", "the input is restored", "the block ends"])
@pytest.mark.parametrize("flavour", CHECKPOINTS)
def test_both_runs_give_the_same_bits(device, flavour, between, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    stem, layer, seen = conv(device), conv(device), []

    def region(x):
        with torch.no_grad():
            gate = F.softmax(layer(x), 1)
        y = F.layer_norm(F.silu(layer(F.batch_norm(x, None, None, training=True))), [8]) * gate
        seen.append(y.detach())
        # As a router does: the shapes that are saved depend on the last bits.
        return y[y.view(torch.int32) % 2 == 0].square().sum()

    with contextlib.ExitStack() as block:
        block.enter_context(eagerlayout.enable())
        features = expect_state(stem(images(device)).tanh(), "pending")
        loss = CHECKPOINTS[flavour](region, features)
        if between == "the input is restored":
            features.data_ptr()
        elif between == "the block ends":
            block.close()
        loss.backward()
    assert len(seen) == 2 and torch.equal(*seen)
    assert eagerlayout.stats().hidden_convs > 0


@pytest.mark.parametrize("flavour", CHECKPOINTS)
def test_exact_ops_in_a_region_and_all_ops_after_it_still_fuse(device, flavour):
    x, states = images(device).requires_grad_(), []

    def region(x):
        states.append(state_of(y := x * x + 1))
        return y.exp()

    with eagerlayout.enable():
        expect_state(CHECKPOINTS[flavour](region, x).tanh(), "pending").sum().backward()
    assert states == ["pending"] * 2


def test_input_that_an_inexact_op_wrote_in_place_is_computed_once(device):
    x, states = images(device).requires_grad_(), []
    with eagerlayout.enable():
        features = expect_state(CHECKPOINTS["hooks"](lambda x: x * 2, x).sigmoid_(), "pending")
        CHECKPOINTS["hooks"](lambda y: states.append((y * y, state_of(y))[1]), features)
    assert states == ["stored"]


def runs_exactly():
    """An inexact op is deferred under the usual policy only."""
    return state_of(torch.ones(4, 64).tanh()) != "pending"


def in_forward(function):
    """Calls `function` in a custom function's `forward`, and returns its result."""
    results = []
    OwnCheckpoint.apply(lambda x: (results.append(function()), x + 1)[1], torch.ones(1, requires_grad=True))
    return results[0]


def suspended_in_inference_mode():
    def generator():
        with torch.inference_mode():
            yield

    next(suspended := generator())
    return suspended


@pytest.mark.parametrize("modes", [[True], [False], [True, False], [False, True]], ids=str)
@pytest.mark.parametrize("flavour", CHECKPOINTS)
def test_both_runs_give_the_same_bits_under_inference_mode(device, flavour, modes):
    (layer, x), seen = (conv(device).requires_grad_(False), images(device)), []

    def region(x):
        with contextlib.ExitStack() as stack:
            for mode in modes:
                stack.enter_context(torch.inference_mode(mode))
            gate = F.softmax(F.layer_norm(layer(x.detach()), [8]), 1)
        seen.append(gate := gate.clone())
        return (x * gate.sum()).sum()

    with eagerlayout.enable():
        loss = CHECKPOINTS[flavour](region, x.requires_grad_())
    loss.backward()
    assert len(seen) == 2 and torch.equal(*seen)


@pytest.mark.parametrize("mode", [True, False])
def test_inference_mode_is_exact_only_in_a_forward(forced, mode):
    probe = torch.inference_mode(mode)(runs_exactly)
    with eagerlayout.enable():
        assert [probe(), in_forward(probe), probe()] == [False, True, False]
        with torch.inference_mode():
            assert not in_forward(probe)


def test_inference_mode_in_a_forward_leaves_other_threads_alone(forced):
    @torch.inference_mode()
    def here_and_there():
        with ThreadPoolExecutor(1) as pool:
            there = pool.submit(eagerlayout.enable(torch.inference_mode()(runs_exactly))).result()
        return runs_exactly(), there

    with eagerlayout.enable():
        assert in_forward(here_and_there) == (True, False)


def test_error_under_inference_mode_ends_the_region(forced):
    with eagerlayout.enable():
        with pytest.raises(ZeroDivisionError) as _kept_traceback:
            in_forward(torch.inference_mode()(lambda: 1 / 0))
        assert not runs_exactly()


def test_inference_mode_that_is_dropped_ends_the_region(forced):
    with eagerlayout.enable():
        in_forward(lambda: torch.inference_mode().__enter__())
        assert not runs_exactly()


def test_generators_may_leave_inference_mode_in_any_order(forced):
    def overlap():
        first, second = suspended_in_inference_mode(), suspended_in_inference_mode()
        seen = [runs_exactly()]
        first.close()
        seen.append(runs_exactly())
        second.close()
        return seen

    # Torch itself stays in inference mode after such an overlap, until an outer guard restores its state.
    with eagerlayout.enable(), torch.inference_mode(False):
        assert in_forward(overlap) == [True, True]
        assert not runs_exactly()


def test_forward_mode_derivative_in_a_forward_is_exact(forced):
    def derivative():
        return state_of(torch.func.jvp(torch.tanh, (torch.ones(4, 64),), (torch.ones(4, 64),))[0])

    with eagerlayout.enable():
        assert in_forward(derivative) != "pending"


def test_first_block_may_begin_under_inference_mode_in_a_forward():
    script = """
        import torch, eagerlayout
        from tests.workflows.test_checkpoints import in_forward, runs_exactly

        probe = torch.inference_mode()(eagerlayout.enable(runs_exactly))
        assert in_forward(probe) and not probe()
    """
    run_python(script, EAGERLAYOUT_FORCE=1)


@pytest.mark.parametrize("breaks", [False, True])
def test_compiled_function_may_enter_inference_mode(forced, breaks):
    graphs = []

    def function(x):
        with torch.inference_mode():
            y = x + 1
            if breaks:
                torch._dynamo.graph_break()
            return y.tanh()

    torch.compiler.reset()
    compiled = torch.compile(
        function, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=not breaks
    )
    x = torch.ones(4, 64)
    with eagerlayout.enable():
        assert in_forward(lambda: state_of(compiled(x))) != "pending"
        assert len(graphs) == 1 + breaks
        assert not runs_exactly()
