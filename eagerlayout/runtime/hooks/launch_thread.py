"""Decides whether a launch thread may run, and drains it before the program looks at the allocator."""

from __future__ import annotations

import atexit
import os
import threading

import torch

from ...config import cores
from ...native.interface import Extension
from .wrapping import run_before

_ALLOCATOR_CALLS = """_cuda_memoryStats _cuda_memorySnapshot _cuda_resetPeakMemoryStats
    _cuda_resetAccumulatedMemoryStats _cuda_setMemoryFraction _cuda_emptyCache _cuda_clearCublasWorkspaces
    _accelerator_getDeviceStats _accelerator_resetPeakStats _accelerator_resetAccumulatedStats
    _accelerator_emptyCache""".split()

_extension: Extension | None = None
# Why the program's threads must issue all work for now.
_holds: set[str] = set()
_holds_lock = threading.RLock()
_thread = threading.local()


def is_possible() -> bool:
    """`CUDA_LAUNCH_BLOCKING` asks for each error at its call, and a second thread needs a second core."""
    is_blocking = os.environ.get("CUDA_LAUNCH_BLOCKING", "0") not in ("", "0")
    return not is_blocking and torch.version.hip is None and cores.for_this_rank() >= 2


def hold(reason: str, is_held: bool) -> None:
    """Keeps work from the launch thread while any reason holds."""
    with _holds_lock:
        (_holds.add if is_held else _holds.discard)(reason)
        if _extension is not None:
            _extension.set_launches_inline(bool(_holds))
    if is_held and _extension is not None:
        _extension.drain(reason)


def set_up_libraries() -> None:
    """Before a capture, which forbids that. The program's warm-up may have set up only the launch thread."""
    if _extension is None or getattr(_thread, "is_set_up", False) or not _extension.has_launch_threads():
        return
    _thread.is_set_up = True
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.no_grad():
        torch.cuda.current_blas_handle()
        image = torch.zeros(1, 2, 1, 1, device="cuda", dtype=torch.float32)
        torch.conv2d(image, image)


def wrap() -> None:
    # The history names the Python stack of the thread that allocates.
    def record_history(enabled: object = None, *_args: object, **_kwargs: object) -> None:
        hold("memory history is recorded", bool(enabled))

    for name in ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy"):
        run_before(torch._C, name, record_history)
    # The observer runs on the thread that allocates, and is never detached.
    run_before(
        torch._C, "_cuda_attach_out_of_memory_observer", lambda _: hold("memory has an observer", True)
    )


def connect(extension: Extension) -> None:
    global _extension
    with _holds_lock:
        _extension = extension
        extension.set_launches_inline(bool(_holds))
    for name in _ALLOCATOR_CALLS:
        run_before(torch._C, name, lambda *_, **__: extension.drain("the program used the allocator"))
    # The libraries' static destructors must find the thread idle.
    atexit.register(hold, "Python is exiting", True)
