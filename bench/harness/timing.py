"""Clocks. Each takes a function that issues one step, and returns milliseconds per step."""

import itertools
import statistics
import time
from collections.abc import Callable

import torch

Run = Callable[[], object]

WINDOWS = 5
# At least the clock rate of any GPU, so that a sleep lasts no less than asked.
GPU_CYCLES_PER_MS = 2_500_000
GPU_WINDOW_MS = 1.0
MAX_GPU_REPEATS = 10


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def latency_ms(run: Run, device: torch.device) -> tuple[float, float]:
    """Times one step from an empty GPU queue: until it has been issued, and until it has finished."""
    synchronize(device)
    start = time.perf_counter()
    run()
    issued = time.perf_counter()
    synchronize(device)
    return (issued - start) * 1e3, (time.perf_counter() - start) * 1e3


def time_steps(run: Run, device: torch.device, seconds: float) -> dict[str, float]:
    """Times steps issued back to back for about `seconds`, and the host's share of a step."""
    run()  # Refills the allocator's cache.
    latencies = [latency_ms(run, device) for _ in range(3)]
    steps = max(1, round(seconds * 1e3 / WINDOWS / min(total for _, total in latencies)))
    # Short steps are the noisiest, and can afford more samples.
    latencies += [latency_ms(run, device) for _ in range(steps - 1)]
    windows = [elapsed / steps for elapsed in _time_windows(run, device, steps)]
    median = statistics.median(windows)
    return {
        "step_ms": median,
        "step_spread": (max(windows) - min(windows)) / median,
        "host_ms": statistics.median(issue for issue, _ in latencies),
    }


def _time_windows(run: Run, device: torch.device, steps: int) -> list[float]:
    if device.type != "cuda":
        return [latency_ms(lambda: _repeat(run, steps), device)[1] for _ in range(WINDOWS)]
    # Events rather than synchronisations divide the windows, so the host runs ahead as in a real loop.
    events = [torch.cuda.Event(enable_timing=True) for _ in range(WINDOWS + 1)]
    for index, event in enumerate(events):
        _repeat(run, steps if index else 1)
        event.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in itertools.pairwise(events)]


def gpu_ms(run: Run, device: torch.device) -> float:
    """Times a short step's kernels alone, by queueing it behind a sleep. On the CPU this is wall time."""
    run()
    issue_ms, total_ms = latency_ms(run, device)
    if device.type != "cuda":
        return total_ms
    repeats = max(1, min(MAX_GPU_REPEATS, int(GPU_WINDOW_MS / total_ms)))
    sleep_ms = issue_ms * repeats + 0.1
    samples = []
    for _ in range(3):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(int(sleep_ms * GPU_CYCLES_PER_MS))
        start.record()
        _repeat(run, repeats)
        end.record()
        if start.query():  # The GPU woke before everything was queued, and may have waited for the host.
            sleep_ms *= 3
        end.synchronize()
        samples.append(start.elapsed_time(end) / repeats)
    return statistics.median(samples)


def _repeat(run: Run, times: int) -> None:
    for _ in range(times):
        run()
