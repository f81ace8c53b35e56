"""Keeps the launch thread running under torch.profiler, with its work attributed: see device/profiler.h."""

from __future__ import annotations

import ctypes
from collections.abc import Collection
from typing import Any

import torch
from torch.autograd import DeviceType, ProfilerActivity

from ...native.interface import Extension
from .wrapping import Function, replace, run_before

_CUPTI_FUNCTIONS = ("cuptiActivityPushExternalCorrelationId", "cuptiActivityPopExternalCorrelationId")
_ID_MASK = (1 << 32) - 1

_extension: Extension | None = None
# What the running profile records. It may begin before the extension has started.
_activities: Collection[ProfilerActivity] | None = None


def wrap() -> None:
    replace(torch.autograd, "_enable_profiler", _wrap_enable)
    run_before(torch.autograd, "_disable_profiler", lambda: _set_activities(None))


def connect(extension: Extension) -> None:
    global _extension
    _extension = extension
    _set_activities(_activities)
    replace(torch.autograd.profiler.profile, "_parse_kineto_results", _wrap_parse)


def _wrap_enable(enable: Function) -> Function:
    def wrapper(config: object, activities: Collection[ProfilerActivity], *args: Any, **kwargs: Any) -> None:
        enable(config, activities, *args, **kwargs)
        _set_activities(activities)

    return wrapper


def _set_activities(activities: Collection[ProfilerActivity] | None) -> None:
    global _activities
    _activities = activities
    if _extension is None:
        return
    functions = None if activities is None else _id_functions(activities)
    if functions is None:
        _extension.end_profile()
    else:
        _extension.begin_profile(*functions)


def _id_functions(activities: Collection[ProfilerActivity]) -> list[int] | None:
    """The addresses of torch's copy of CUPTI's functions: zeros if they are not needed, None if not found."""
    if ProfilerActivity.CPU not in activities or ProfilerActivity.CUDA not in activities:
        return [0, 0]
    try:
        # A lookup in a library also searches those that it depends on.
        library = ctypes.CDLL(torch._C.__file__)
        return [ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in _CUPTI_FUNCTIONS]
    except (AttributeError, OSError):
        return None


def _wrap_parse(parse: Function) -> Function:
    """Torch moves a CUDA call to the thread of its op, and then nests each thread's events by their times.

    The launch thread's calls would land in whichever ops the program was running by then, so they go back.
    """

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        events = parse(*args, **kwargs)
        ids = set(_extension.launch_thread_ids()) if _extension else set()
        for event in events if ids else ():
            if (
                event.device_type == DeviceType.CPU
                and (id := (event.device_resource_id or 0) & _ID_MASK) in ids
            ):
                event.thread = id
        return events

    return wrapper
