"""Hooks each way in which Python takes the address of a tensor's memory.

The program may write through a kept address at any time, so the runtime reads such memory when an op is
called and never later.
"""

from __future__ import annotations

import contextlib
import importlib.util
import sys
import weakref
from types import FrameType

import torch

from ...native.interface import Extension
from .wrapping import run_before

# These take addresses only to compare them, as a loader does to find tied weights.
_COMPARING_PACKAGES = frozenset(
    "accelerate diffusers huggingface_hub peft safetensors torch transformers".split()
)
_GETTERS = frozenset("data_ptr _data_ptr const_data_ptr raw_cuda_graph raw_cuda_graph_exec".split())
# The native code in these is reached only through the dispatcher.
_PACKAGES_OF_OPS = ("torch", "torchaudio", "torchvision")
_DLPACK_TABLE = "__dlpack_c_exchange_api__"

_extension: Extension | None = None
# What the program took before the extension started. `connect` passes it on.
_kept_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
_graph_handle_is_kept = False


class _DlpackTable:
    """Stands for the C functions through which any library can take a tensor's address."""

    is_taken = False

    def __init__(self, table: object) -> None:
        self._table = table

    def __get__(self, _tensor: object, _owner: type) -> object:
        if not self.is_taken and not _is_introspection(sys._getframe().f_back):
            _DlpackTable.is_taken = True
            if _extension is not None:
                _extension.before_dlpack_table()
        return self._table


def wrap() -> None:
    for name in ("data_ptr", "const_data_ptr"):
        run_before(torch.Tensor, name, lambda tensor, *_, **__: _take_tensor(tensor, _caller_keeps()))
    for name in ("_to_dlpack", "_to_dlpack_versioned", "_data_address"):
        run_before(torch._C, name, lambda data=None, *_, **__: _take_tensor(data, True))
    setattr(torch.Tensor, _DLPACK_TABLE, _DlpackTable(getattr(torch.Tensor, _DLPACK_TABLE)))

    storage = torch.UntypedStorage
    run_before(storage, "data_ptr", lambda self: _take_storage(self, _caller_keeps()))
    run_before(storage, "resize_", lambda self, *_, **__: _take_storage(self, False))
    run_before(storage, "_share_cuda_", lambda self, *_, **__: _take_storage(self, True))
    run_before(storage, "__getitem__", _index_storage)

    for name in ("raw_cuda_graph", "raw_cuda_graph_exec"):
        run_before(torch._C._CUDAGraph, name, lambda _: _take_graph_handle(_caller_keeps()))


def connect(extension: Extension) -> None:
    global _extension
    _extension = extension
    while _kept_storages:
        _take_storage(_kept_storages.pop(), True)
    _take_graph_handle(_graph_handle_is_kept)
    if _DlpackTable.is_taken:
        extension.before_dlpack_table()
    for package in filter(None, map(importlib.util.find_spec, _PACKAGES_OF_OPS)):
        for folder in package.submodule_search_locations or ():
            extension.trust_libraries_in(folder)


def _is_introspection(frame: FrameType | None) -> bool:
    """Such code looks at every attribute of a class, and calls none."""
    if frame is None or "getattr" not in frame.f_code.co_names:
        return False
    return str(frame.f_globals.get("__name__")).partition(".")[0] in ("inspect", "torch")


def _caller_keeps() -> bool:
    # Above this function are the action and the wrapper. A native thread has no more.
    frame: FrameType | None = sys._getframe(2).f_back
    while frame is not None:
        package, code = str(frame.f_globals.get("__name__")).partition(".")[0], frame.f_code
        if code.co_name == "__cuda_array_interface__":
            return True
        # Look past a getter, and past a helper such as `tree_map` that was merely given one.
        if code.co_name not in _GETTERS and package != "eagerlayout":
            # Triton launches on the current stream at once.
            if package == "triton":
                return False
            if package not in _COMPARING_PACKAGES:
                return True
            if not _GETTERS.isdisjoint(code.co_names):
                return False
        frame = frame.f_back
    return True


def _take_tensor(tensor: object, is_kept: bool) -> None:
    if not isinstance(tensor, torch.Tensor):
        return
    if _extension is not None:
        _extension.before_tensor_address(tensor, is_kept)
    elif is_kept:
        # The call itself reports a tensor that has no storage.
        with torch._C.DisableTorchFunction(), contextlib.suppress(RuntimeError):
            _take_storage(torch._C.TensorBase.untyped_storage(tensor), True)


def _take_storage(storage: torch.UntypedStorage, is_kept: bool) -> None:
    # In this order, so that a `connect` on another thread cannot miss it.
    if _extension is None and is_kept:
        _kept_storages.add(storage)
    if _extension is not None:
        _extension.before_storage_address(storage._cdata, is_kept)


def _index_storage(storage: torch.UntypedStorage, index: object) -> None:
    # A slice is another storage on the same memory, through which writes pass no barrier.
    if isinstance(index, slice):
        _take_storage(storage, True)


def _take_graph_handle(is_kept: bool) -> None:
    global _graph_handle_is_kept
    _graph_handle_is_kept |= is_kept
    if is_kept and _extension is not None:
        _extension.before_graph_handle()
