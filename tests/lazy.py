"""Tensors in each of the runtime's states. Outside a block the same calls give plain ones."""

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import eagerlayout
from eagerlayout.runtime.mode import Mode
from tests.networks import CHANNELS
from tests.support import EXACT, assert_same, state_of

SHAPE = (2, CHANNELS, 4, 4)


def is_on():
    return any(isinstance(mode, Mode) for mode in _get_current_dispatch_mode_stack())


def expect_state(tensor, state):
    assert not is_on() or state_of(tensor) == state, state_of(tensor)
    return tensor


def plain(device, shape=SHAPE):
    """Small whole numbers, whose sums and products are exact in any order."""
    with torch._C._DisableTorchDispatch():
        return torch.randint(-4, 5, shape, dtype=torch.float32, device=device)


def pending(device):
    return expect_state(plain(device) * 2 + 1, "pending")


def hidden(device):
    weight = plain(device, (CHANNELS, CHANNELS, 1, 1)).requires_grad_()
    with torch.enable_grad():
        result = F.conv2d(plain(device), weight)
    return expect_state(result.detach(), "hidden")


def pending_on_hidden(device):
    return expect_state(hidden(device) * 2 + 1, "pending")


def awaiting_convolution(device):
    return expect_state(F.conv2d(plain(device), plain(device, (CHANNELS, CHANNELS, 1, 1))), "pending")


def stored(device):
    result = pending(device)
    if is_on():
        eagerlayout.runtime.process.current().extension.flush("a test asked")
    return expect_state(result, "stored")


LAZY = [pending, hidden, pending_on_hidden, awaiting_convolution, stored]


def same_as_eager(program):
    """For a program that proves the optimisation with `expect_state`, as the makers above do."""
    torch.manual_seed(0)
    want = program()
    for _ in range(2):
        torch.manual_seed(0)
        with eagerlayout.enable():
            got = program()
        assert_same(got, want, **EXACT)
