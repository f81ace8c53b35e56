"""Hooks the CUDA calls that order work or redirect it, and do not go through c10's device guard."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch

from ...native.interface import Extension
from . import launch_thread
from .wrapping import Function, replace, run_after, run_before

_CAPTURE = "a CUDA graph is captured"
_POOL = "allocations go to a memory pool"

_extension: Extension | None = None
_has_used_side_stream = False
# The captures and the pools that are open, during which everything runs as stock eager.
_suspensions: Counter[Hashable] = Counter()
_suspensions_lock = threading.RLock()


def wrap() -> None:
    run_before(torch._C, "_cuda_setStream", _set_stream)
    run_before(torch._C, "_accelerator_setStream", lambda stream: _set_stream(stream.stream_id))

    graph = torch._C._CUDAGraph
    _suspend_in(graph, "capture_begin", lambda self, *_, **__: id(self), _CAPTURE)
    run_before(graph, "capture_begin", lambda *_, **__: launch_thread.set_up_libraries())
    for name in ("capture_end", "capture_end_pre"):
        run_after(graph, name, lambda self: _resume(id(self)))
    run_before(graph, "replay", _replay)

    for scope in ("", "CurrentThread", "CurrentStream"):
        _suspend_in(torch._C, f"_cuda_beginAllocate{scope}ToPool", lambda *pool: repr(pool), _POOL)
    run_after(torch._C, "_cuda_endAllocateToPool", lambda *pool: _resume(repr(pool)))


def connect(extension: Extension) -> None:
    global _extension
    with _suspensions_lock:
        _extension = extension
        for _ in range(_suspensions.total()):
            extension.suspend(_CAPTURE)
    if _has_used_side_stream:
        extension.before_side_stream()

    def synchronise(*_args: object, **_kwargs: object) -> None:
        extension.before_synchronisation()

    def wait_for_gpu(*_args: object, **_kwargs: object) -> None:
        extension.before_gpu_wait()

    # The other stream may have been writing weights.
    def wait_for_other_stream(*_args: object, **_kwargs: object) -> None:
        extension.end_forward_pass()

    run_before(torch._C, "_cuda_synchronize", wait_for_gpu)
    run_before(torch.cuda.Stream, "synchronize", wait_for_gpu)
    run_before(torch.cuda.Event, "record", synchronise)
    run_before(torch.cuda.Stream, "query", synchronise)
    for name in ("synchronize", "query", "wait"):
        run_before(torch.cuda.Event, name, wait_for_other_stream)


def _set_stream(stream_id: int = 0, *_args: object, **_kwargs: object) -> None:
    global _has_used_side_stream
    if stream_id != 0:
        _has_used_side_stream = True
        if _extension is not None:
            _extension.before_side_stream()


def _replay(_graph: object) -> None:
    if _extension is not None:
        _extension.before_graph_replay()


def _suspend_in(owner: object, name: str, key_of: Callable[..., Hashable], reason: str) -> None:
    def make_wrapper(begin: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> None:
            key = key_of(*args, **kwargs)
            with _suspensions_lock:
                if _extension is not None:
                    _extension.suspend(reason)
                _suspensions[key] += 1
            try:
                begin(*args, **kwargs)
            except BaseException:
                _resume(key)
                raise

        return wrapper

    replace(owner, name, make_wrapper)


def _resume(key: Hashable) -> None:
    with _suspensions_lock:
        if _suspensions[key] > 0:
            _suspensions.subtract([key])
            if not _suspensions[key]:
                del _suspensions[key]
            if _extension is not None:
                _extension.resume()
