"""Running out of memory on purpose."""

import contextlib
import gc
import resource
from pathlib import Path

import pytest
import torch

# A square this wide takes 256 MB, and `little_memory` leaves far less.
SIDE = 8192
SPARE_BYTES = 32 << 20


@contextlib.contextmanager
def little_memory(device):
    gc.collect()
    ballast = []
    if device == "cuda":
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + SPARE_BYTES) / total)
    else:
        limits = resource.getrlimit(resource.RLIMIT_AS)
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + SPARE_BYTES, limits[1]))
    # Earlier tests may have left holes in the heap or in a cached segment, which need no new memory.
    with contextlib.suppress(RuntimeError), torch._C._DisableTorchDispatch():
        while True:
            ballast.append(torch.empty(SIDE, SIDE // 2, device=device))
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_per_process_memory_fraction(1.0)
        else:
            resource.setrlimit(resource.RLIMIT_AS, limits)


def out_of_memory(device):
    if device == "cuda":
        return pytest.raises(torch.OutOfMemoryError)
    return pytest.raises(RuntimeError, match="can't allocate memory")
