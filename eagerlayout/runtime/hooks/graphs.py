"""Hooks the capture and replay of CUDA graphs, and the program's memory pools."""

from __future__ import annotations

import gc
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch

from ...native.interface import Extension
from . import launch_thread
from .wrapping import Function, replace, run_after

_SUSPENDED = "a memory pool is in use, or a capture began before the first block"

_extension: Extension | None = None
_wait_for_kernels: Callable[[], None]
# The open captures that record our kernels, by the id of their graph.
_captures: dict[int, int] = {}
# The one among them that turned the garbage collector off, if any did.
_holds_collector: set[int] = set()
# The other open captures, and the pools in use, during which everything runs as stock eager.
_suspensions: Counter[Hashable] = Counter()
_suspensions_lock = threading.RLock()


def wrap() -> None:
    graph = torch._C._CUDAGraph
    replace(graph, "capture_begin", _wrap_begin)
    for name in ("capture_end", "capture_end_pre"):
        replace(graph, name, _wrap_end)
    replace(graph, "replay", _wrap_replay)
    replace(torch.cuda.graph, "__exit__", _wrap_exit)

    for scope in ("", "CurrentThread", "CurrentStream"):
        replace(torch._C, f"_cuda_beginAllocate{scope}ToPool", _wrap_pool)
    run_after(torch._C, "_cuda_endAllocateToPool", lambda *pool: _resume(repr(pool)))


def connect(extension: Extension, wait_for_kernels: Callable[[], None]) -> None:
    global _extension, _wait_for_kernels
    with _suspensions_lock:
        _extension, _wait_for_kernels = extension, wait_for_kernels
        for _ in range(_suspensions.total()):
            extension.suspend(_SUSPENDED)


def _call_unseen(function: Function, *args: Any, **kwargs: Any) -> Any:
    """A graph sets its generators' seeds and offsets by ops, which must run at once."""
    with torch._C._DisableTorchDispatch():
        return function(*args, **kwargs)


def _wrap_begin(begin: Function) -> Function:
    def wrapper(graph: object, *args: Any, **kwargs: Any) -> None:
        if _extension is None or torch.version.hip or not hasattr(graph, "__dict__"):
            return _begin_suspension(id(graph), begin, graph, *args, **kwargs)
        # A capture would wait for its kernels one at a time.
        _wait_for_kernels()
        launch_thread.set_up_libraries()
        _extension.before_capture()
        _call_unseen(begin, graph, *args, **kwargs)
        _captures[id(graph)] = _extension.begin_capture()
        # Tracing and compiling would set off collections, and collecting an old graph ruins a capture.
        if gc.isenabled():
            _holds_collector.add(id(graph))
            gc.disable()

    return wrapper


def _wrap_end(end: Function) -> Function:
    def wrapper(graph: object, *args: Any, **kwargs: Any) -> Any:
        try:
            if _extension is not None and id(graph) in _captures:
                vars(graph)["_eagerlayout_inputs"] = _extension.end_capture(_captures.pop(id(graph)))
        finally:
            try:
                result = _call_unseen(end, graph, *args, **kwargs)
            finally:
                _resume(id(graph))
                if id(graph) in _holds_collector:
                    _holds_collector.remove(id(graph))
                    gc.enable()
        return result

    return wrapper


def _wrap_exit(leave: Function) -> Function:
    """Torch stays on the capture's stream if `capture_end` raises, as it does when a pending op fails."""

    def wrapper(context: torch.cuda.graph, *exception: Any) -> Any:
        try:
            return leave(context, *exception)
        except BaseException:
            context.stream_ctx.__exit__(*exception)
            raise

    return wrapper


def _wrap_replay(replay: Function) -> Function:
    def wrapper(graph: object) -> None:
        if _extension is not None:
            _extension.before_replay()
        _call_unseen(replay, graph)

    return wrapper


def _wrap_pool(begin: Function) -> Function:
    return lambda *pool: _begin_suspension(repr(pool), begin, *pool)


def _begin_suspension(key: Hashable, begin: Function, /, *args: Any, **kwargs: Any) -> None:
    with _suspensions_lock:
        if _extension is not None:
            _extension.suspend(_SUSPENDED)
        _suspensions[key] += 1
    try:
        begin(*args, **kwargs)
    except BaseException:
        _resume(key)
        raise


def _resume(key: Hashable) -> None:
    with _suspensions_lock:
        if _suspensions[key] > 0:
            _suspensions.subtract([key])
            if not _suspensions[key]:
                del _suspensions[key]
            if _extension is not None:
                _extension.resume()
