"""A kernel writes its result over an input that dies with it, and over no other."""

import pytest
import torch
import torch.nn.functional as F

import eagerlayout
from eagerlayout.runtime import process
from tests.support import CLOSE, check, on_every_backend


def address(tensor):
    """Where a value is stored, which leaves it lazy."""
    tensor.roll(1)
    return process.start().extension.peek(tensor).data_ptr()


@on_every_backend
def test_an_activation_takes_the_memory_of_a_product(device):
    a = torch.randn(32, 32, device=device)
    with eagerlayout.enable():
        x = a @ a
        before = address(x)
        x = F.gelu(x) * a
        assert address(x) == before
    torch.testing.assert_close(x, F.gelu(a @ a) * a, **CLOSE)


# From a product, a value to compute first, and others.
STILL_NEEDED = {
    "held": lambda x: (x.relu(), x),
    "held by a view": lambda x: (x.relu(), x[1:]),
    "read by a pending value": lambda x: (x.relu(), x + 1),
    "read by a pending value on the way": lambda x: ((y := x + 1).relu(), y),
    "read at other places": lambda x: (x + x.t(),),
    "read transposed": lambda x: (x.t().contiguous() + 1,),
    "read shifted": lambda x: (torch.cat([x[16:], x[:16]]) + 1,),
    "read by the pieces of a cat": lambda x: (torch.cat(y := [x[:80].abs(), x[80:] * 2]), y),
    "read by a padded piece": lambda x: (F.pad(y := x[:150] * 2, (0, 0, 0, 10)), y),
    "read by a piece that the kernel skips": lambda x: (x + (y := torch.cat([x, x[:1] * 0])[159:] * 2)[1], y),
    "narrower": lambda x: (x.double() + 1,),
}


@pytest.mark.parametrize("name", STILL_NEEDED)
def test_memory_that_is_still_needed_is_left_alone(name, device):
    a = torch.randn(160, 160, device=device)

    def program():
        first, *others = STILL_NEEDED[name](a @ a)
        first.roll(1)
        return first, others

    check(program, expect="launches", tolerance=CLOSE)
