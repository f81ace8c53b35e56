"""Small constant tensors and ranges are deferred on a GPU."""

import pytest
import torch

from eagerlayout.ops.factories import MAX_ELEMENTS
from tests.lazy import expect_state, hidden, pending, plain, same_as_eager
from tests.support import raised


@pytest.fixture
def device(device, request):
    if device == "cpu":
        request.getfixturevalue("gpu_lowerings")
    return device


def on(device):
    """Factories are left alone until a GPU has had deferred work."""
    return {"device": pending(device).roll(1).device.type}


DEFERRED = [
    lambda x, **on: torch.zeros(3, 1, 2, **on),
    lambda x, **on: torch.ones((), dtype=torch.bool, **on),
    lambda x, **on: torch.full((3,), 7, **on),
    lambda x, **on: torch.full((3,), True, **on),
    lambda x, **on: torch.full((3,), 0.1, dtype=torch.bfloat16, **on),
    lambda x, **on: torch.full((3,), -0.0, **on),
    lambda x, **on: torch.full((3,), 2**62 + 1, **on),
    lambda x, **on: torch.scalar_tensor(3, **on),
    lambda x, **on: torch.scalar_tensor(float("-inf"), dtype=torch.half, **on),
    lambda x, **on: torch.arange(5, **on),
    lambda x, **on: torch.arange(-3, 4, **on),
    lambda x, **on: x.new_zeros(2, 3),
    lambda x, **on: x.new_ones(2, dtype=torch.int8),
    lambda x, **on: x.new_full((2,), 1e-3, **on),
    lambda x, **on: torch.zeros_like(x),
    lambda x, **on: torch.ones_like(x.permute(0, 2, 3, 1)),
    lambda x, **on: torch.full_like(x[:, ::2].transpose(0, 1), 3, dtype=torch.float64),
    lambda x, **on: torch.ones_like(x[:1].expand(3, -1, -1, -1)),
]


@pytest.mark.parametrize("make", DEFERRED)
@pytest.mark.parametrize("model", [plain, hidden])
def test_deferred(device, make, model):
    same_as_eager(lambda: expect_state(make(model(device), **on(device)), "pending"))


LEFT_TO_TORCH = [
    lambda x, **on: torch.zeros(MAX_ELEMENTS + 1, dtype=torch.bool, **on),
    lambda x, **on: torch.zeros(0, 3, **on),
    lambda x, **on: torch.ones(2, dtype=torch.complex64, **on),
    lambda x, **on: torch.full((2,), 2.5, dtype=torch.int32, **on),
    lambda x, **on: torch.arange(3.5, **on),
    lambda x, **on: torch.arange(3, 3, **on),
    lambda x, **on: torch.ones_like(x, memory_format=torch.channels_last),
]


@pytest.mark.parametrize("make", LEFT_TO_TORCH)
def test_left_to_torch(device, make):
    same_as_eager(lambda: expect_state(make(pending(device), **on(device)), "plain"))


def test_errors(device):
    calls = [
        lambda: torch.zeros(-1, **on(device)),
        lambda: torch.zeros(2**40, 2**40, **on(device)),
        lambda: torch.full((2,), 1e6, dtype=torch.half, **on(device)),
        lambda: torch.full((2,), 300, dtype=torch.int8, **on(device)),
        lambda: torch.arange(4, 2, **on(device)),
    ]
    same_as_eager(lambda: [raised(call) for call in calls])


def test_result_is_written_in_part(device):
    def program():
        mask = expect_state(torch.zeros(4, 4, **on(device)), "pending")
        mask[1:, :2] = 1
        mask[0, 0] += 2
        return mask

    same_as_eager(program)
