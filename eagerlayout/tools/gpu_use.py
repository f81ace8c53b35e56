"""What a step takes of the GPUs. Nothing here starts CUDA, or gives a GPU a context that it did not have."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile


def devices() -> list[int]:
    """The GPUs on which this process has memory."""
    if not torch.cuda.is_initialized():
        return []
    return [index for index in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(index)]


def synchronise(indices: Iterable[int]) -> None:
    for index in indices:
        torch.cuda.synchronize(index)


def peak_bytes(run: Callable[[], object]) -> int | None:
    """The most that tensors took during `run`, summed over the GPUs. It resets torch's own peaks."""
    indices = devices()
    for index in indices:
        torch.cuda.reset_peak_memory_stats(index)
    run()
    return sum(map(torch.cuda.max_memory_allocated, indices)) if indices else None


def busy_seconds(run: Callable[[], object], times: int) -> float | None:
    """For how long, in each call, any kernel or copy was running. None if the profiler saw none.

    The time that the host takes to issue a step would not tell, since it includes any wait for the GPU.
    """
    indices = devices()
    synchronise(indices)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*clears events at the end of each cycle")
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            for _ in range(times):
                run()
            synchronise(indices)
        microseconds = covered(
            (event.time_range.start, event.time_range.end)
            for event in profiler.events() or ()
            if event.device_type == DeviceType.CUDA and not event.is_user_annotation
        )
    return microseconds / 1e6 / times or None


def covered(intervals: Iterable[tuple[float, float]]) -> float:
    """The length of their union."""
    total, reached = 0.0, -float("inf")
    for start, end in sorted(intervals):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total
