"""A small buffer that dies is kept for the next kernel, unless anything else could still read it."""

import gc

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import eagerlayout
from eagerlayout.config.limits import LIMITS
from tests.lazy import plain, same_as_eager, stored


def allocations(device, program):
    if device == "cuda":
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        program()
        return torch.cuda.memory_stats()["allocation.all.allocated"] - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        program()
    events = profiler.profiler.kineto_results.events()
    return sum(event.name() == "[memory]" and event.nbytes() > 0 for event in events)


@pytest.fixture
def no_collections():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(("size", "expected"), [(100, 0), (1 << 15, 1)])
def test_only_a_small_result_needs_no_allocation_the_second_time(device, no_collections, size, expected):
    x = plain(device, (size,))

    @eagerlayout.enable
    def program():
        return x + x

    program()  # An op's first call also runs it on samples.
    gc.collect()
    eagerlayout.reset_stats()
    assert [allocations(device, program) for _ in range(2)] == [1, expected]
    gc.collect()
    assert allocations(device, program) == 1
    assert eagerlayout.stats().launches == 3


HOLDERS = {
    "tensor": lambda x: x,
    "view": lambda x: x[1],
    "pending value": lambda x: x + 1,
    "storage": lambda x: x.new_empty(0).set_(x.untyped_storage()),
    "capsule": lambda x: torch.from_dlpack(x),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_memory_that_is_still_held_is_no_spare(device, holder):
    same_as_eager(lambda: (HOLDERS[holder](stored(device)), [stored(device) for _ in range(3)]))


@pytest.mark.gpu
def test_spares_are_bounded_and_go_with_the_cache(forced, no_collections):
    x = plain("cuda", (1 << 13,))
    before = torch.cuda.memory_allocated()
    with eagerlayout.enable():
        results = [x + number for number in range(500)]
    del results
    assert 0 < torch.cuda.memory_allocated() - before <= LIMITS.spare_bytes
    torch.cuda.empty_cache()
    assert torch.cuda.memory_allocated() == before
