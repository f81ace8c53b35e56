"""A checkpointed region computes the same bits twice, whatever happens between its two runs."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import eagerlayout
from tests.lazy import expect_state
from tests.networks import conv, images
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
