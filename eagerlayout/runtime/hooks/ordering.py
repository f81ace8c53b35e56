"""Hooks the CUDA calls that order work or share a stream, and do not go through c10's device guard."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from ...native.interface import Extension
from .wrapping import Function, replace, run_before

# These read a stream's handle to compare it, or to launch a kernel on it at once.
_TRANSIENT_PACKAGES = ("torch", "triton")
_EXPORTERS = ("__cuda_stream__", "_as_parameter_")

_extension: Extension | None = None
_has_used_side_stream = False
# The ids and devices of the streams whose handles other libraries have.
_shared_streams: set[tuple[int, int]] = set()


class _Handle:
    """Stands for the attribute through which another library takes a stream's handle."""

    def __init__(self, attribute: Any) -> None:
        self._attribute = attribute

    def __get__(self, stream: torch.Stream | None, owner: type) -> Any:
        caller = sys._getframe().f_back
        if stream is not None and (
            caller is None
            or str(caller.f_globals.get("__name__")).partition(".")[0] not in _TRANSIENT_PACKAGES
            or caller.f_code.co_name in _EXPORTERS
        ):
            _set_shared(stream, True)
        return self._attribute.__get__(stream, owner)


def wrap() -> None:
    run_before(torch._C, "_cuda_setStream", _set_stream)
    run_before(torch._C, "_accelerator_setStream", lambda stream: _set_stream(stream.stream_id))
    for name in ("cuda_stream", "native_handle"):
        if attribute := getattr(torch.cuda.Stream, name, None):
            setattr(torch.cuda.Stream, name, _Handle(attribute))
    torch.cuda.Stream.__init__ = _note_new_stream  # type: ignore[assignment, method-assign]


def connect(extension: Extension) -> None:
    global _extension
    _extension = extension
    if _has_used_side_stream:
        extension.before_side_stream()
    for stream in list(_shared_streams):
        extension.set_shared(*stream, True)

    def synchronise(stream: torch.Stream, host_waits: bool = False) -> None:
        extension.before_synchronisation(stream.stream_id, stream.device_index, host_waits)

    def with_its_stream(action: Callable[[torch.Stream], None], original: Function) -> Function:
        def wrapper(event: object, stream: object = None) -> Any:
            stream = torch.cuda.current_stream() if stream is None else stream
            # The call itself reports anything else.
            if isinstance(stream, torch.Stream):
                action(stream)
            return original(event, stream)

        return wrapper

    def wait(stream: torch.Stream) -> None:
        extension.before_stream_waits(stream.stream_id, stream.device_index)

    # The other stream may have been writing weights.
    def wait_for_other_stream(*_args: object, **_kwargs: object) -> None:
        extension.end_forward_pass()

    run_before(torch._C, "_cuda_synchronize", extension.before_device_synchronisation)
    run_before(torch.cuda.Stream, "synchronize", lambda stream: synchronise(stream, host_waits=True))
    replace(torch.cuda.Event, "record", functools.partial(with_its_stream, synchronise))
    replace(torch.cuda.Event, "wait", functools.partial(with_its_stream, wait))
    run_before(torch.cuda.Stream, "query", synchronise)
    for name in ("synchronize", "query"):
        run_before(torch.cuda.Event, name, wait_for_other_stream)


def _set_stream(stream_id: int = 0, *_args: object, **_kwargs: object) -> None:
    global _has_used_side_stream
    if stream_id != 0:
        _has_used_side_stream = True
        if _extension is not None:
            _extension.before_side_stream()


def _set_shared(stream: torch.Stream, is_shared: bool) -> None:
    key = stream.stream_id, stream.device_index
    (_shared_streams.add if is_shared else _shared_streams.discard)(key)
    if _extension is not None:
        _extension.set_shared(*key, is_shared)


def _note_new_stream(stream: torch.Stream, *_args: object, **keywords: object) -> None:
    # Torch hands out the streams of a small pool in turn, and the program takes each to be a new one.
    if _shared_streams and "stream_id" not in keywords:
        _set_shared(stream, False)
