"""Wraps the few torch calls that matter to the runtime and pass neither the dispatcher nor a barrier."""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.dlpack

from .native.interface import Extension


def install(extension: Extension) -> None:
    _hook_synchronisation(extension)
    _hook_raw_memory(extension)
    _hook_graphs(extension)
    _hook_backward(extension)
    # Cached weights hold on to their sources, so they go when the program asks for memory back.
    _run_before(torch._C, "_cuda_emptyCache", extension.sweep)
    _run_before(torch._C, "_accelerator_emptyCache", extension.sweep)
    gc.callbacks.append(extension.on_collection)


def _run_before(owner: object, name: str, action: Callable[..., object]) -> None:
    """Makes `owner.name(...)` call `action` with the same arguments first. Some builds lack some names."""
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        action(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)


def _hook_synchronisation(extension: Extension) -> None:
    def flush(*_args: object, **_kwargs: object) -> None:
        extension.note_synchronisation()
        extension.flush("the program synchronised")

    _run_before(torch._C, "_cuda_synchronize", flush)
    _run_before(torch._C, "_accelerator_synchronizeDevice", flush)
    _run_before(torch.cuda.Event, "record", flush)
    _run_before(torch.cuda.Stream, "synchronize", flush)
    _run_before(torch.cuda.Stream, "query", flush)


def _hook_raw_memory(extension: Extension) -> None:
    def address_taken(tensor: object, *_args: object, only_if_seen: bool = False, **_kwargs: object) -> None:
        if isinstance(tensor, torch.Tensor):
            extension.before_raw_address(tensor, only_if_seen)

    # Loaders compare addresses to find tied weights, which must not cost those weights their folding.
    _run_before(torch.Tensor, "data_ptr", functools.partial(address_taken, only_if_seen=True))
    _run_before(torch._C, "_to_dlpack", address_taken)
    _run_before(torch._C, "_to_dlpack_versioned", address_taken)
    _run_before(torch.utils.dlpack, "to_dlpack", address_taken)
    _run_before(torch, "to_dlpack", address_taken)

    def storage_address_taken(storage: torch.UntypedStorage) -> None:
        # Torch itself, when it saves or shares a tensor, only compares addresses.
        caller = sys._getframe(2).f_globals.get("__name__", "")
        extension.release_storage(storage._cdata, caller.partition(".")[0] != "torch")

    _run_before(torch.UntypedStorage, "data_ptr", storage_address_taken)
    _run_before(
        torch.UntypedStorage, "resize_", lambda storage, *_: extension.release_storage(storage._cdata, False)
    )


def _hook_graphs(extension: Extension) -> None:
    graph = torch.cuda.CUDAGraph
    begin, end = graph.capture_begin, graph.capture_end
    capturing: set[int] = set()

    @functools.wraps(begin)
    def capture_begin(self: torch.cuda.CUDAGraph, *args: Any, **kwargs: Any) -> None:
        extension.before_graph(True)
        try:
            begin(self, *args, **kwargs)
        except BaseException:
            extension.after_capture()
            raise
        capturing.add(id(self))

    @functools.wraps(end)
    def capture_end(self: torch.cuda.CUDAGraph) -> None:
        try:
            end(self)
        finally:
            if id(self) in capturing:
                capturing.remove(id(self))
                extension.after_capture()

    graph.capture_begin = capture_begin  # type: ignore[method-assign]
    graph.capture_end = capture_end  # type: ignore[method-assign]
    _run_before(graph, "replay", lambda _graph: extension.before_graph(False))


def _hook_backward(extension: Extension) -> None:
    # With no Python frame of ours, there is none for torch.compile to trace or for a traceback to show.
    if engine := getattr(torch.autograd, "_engine_run_backward", None):
        wrapper = functools.update_wrapper(functools.partial(extension.run_backward, engine), engine)
        vars(torch.autograd)["_engine_run_backward"] = wrapper
