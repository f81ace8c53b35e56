"""A kernel writes its result over an input that dies with it, and over no other."""

import pytest
import torch
import torch.nn.functional as F

import eagerlayout
from eagerlayout import runtime
from tests.support import CLOSE, check


def address(tensor):
    """Where a value is stored, which leaves it lazy."""
    tensor.flip(0)
    return runtime.start().extension.peek(tensor).data_ptr()


def test_an_activation_takes_the_memory_of_a_product(device):
    a = torch.randn(32, 32, device=device)
    with eagerlayout.enable():
        x = a @ a
        before = address(x)
        x = F.gelu(x) * a
        assert address(x) == before
    torch.testing.assert_close(x, F.gelu(a @ a) * a, **CLOSE)


def later(first, second):
    """Both values, with the first computed alone."""
    first.flip(0)
    return first, second


STILL_NEEDED = {
    "held": lambda x: later(x.relu(), x),
    "held by a view": lambda x: later(x.relu(), x[1:]),
    "read by a pending value": lambda x: later(x.relu(), x + 1),
    "read by a pending value on the way": lambda x: later((y := x + 1).relu(), y),
    "read at other places": lambda x: x + x.t(),
    "read transposed": lambda x: x.t().contiguous() + 1,
    "read shifted": lambda x: torch.cat([x[16:], x[:16]]) + 1,
    "narrower": lambda x: x.double() + 1,
}


@pytest.mark.parametrize("name", STILL_NEEDED)
def test_memory_that_is_still_needed_is_left_alone(name, device):
    a = torch.randn(160, 160, device=device)
    check(lambda: STILL_NEEDED[name](a @ a), expect="launches", tolerance=CLOSE)
