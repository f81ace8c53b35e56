"""Orders, delays and observes work on a GPU."""

import torch

from bench.harness.profiling import record_kernels


def stall():
    """Keeps the current stream busy for some milliseconds, so that a missing wait loses its race."""
    torch.cuda._sleep(20_000_000)


def wait_stream(side):
    side.wait_stream(torch.cuda.default_stream())


def wait_event(side):
    side.wait_event(torch.cuda.default_stream().record_event())


def wait_generic_event(side):
    event = torch.Event("cuda")
    event.record()
    event.wait(side)


def warmed_up(step):
    side = torch.cuda.Stream()
    wait_stream(side)
    with torch.cuda.stream(side):
        for _ in range(2):
            step()
    torch.cuda.default_stream().wait_stream(side)


def finish_capture():
    """Call before the first replay of a graph that draws random numbers.

    Torch zeroes the generator's offset on the capture's stream. That races with the replay, which sets it.
    """
    torch.cuda.synchronize()


def kernels_in(run):
    return [kernel.name for kernel in record_kernels(run)]
