"""Which task or generator a block belongs to, as the running frames tell it."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Sequence
from types import FrameType

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_SUSPENDS = _GENERATOR | inspect.CO_COROUTINE

# Names a frame without keeping it, since an abandoned generator or task must still be collected.
Key = tuple[int, int]


def key(frame: FrameType) -> Key:
    return id(frame), id(frame.f_code)


def running() -> list[FrameType]:
    """The frames of the generators and coroutines that led to this call, innermost first."""
    found = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        # A generator expression can enter a block only for an `ExitStack`, which outlives it.
        if frame.f_code.co_flags & _SUSPENDS and frame.f_code.co_name != "<genexpr>":
            found.append(frame)
        frame = frame.f_back
    return found


def is_task(frame: FrameType) -> bool:
    """Whether this is a coroutine that no other awaits, and so one that an event loop resumes."""
    is_awaited = frame.f_back is not None and frame.f_back.f_code.co_flags & _SUSPENDS
    return bool(frame.f_code.co_flags & inspect.CO_COROUTINE) and not is_awaited


def owner(frames: Sequence[FrameType]) -> FrameType | None:
    """The task or generator that holds a block entered now. None if the thread does."""
    for frame in frames:
        if is_task(frame) or (frame.f_code.co_flags & _GENERATOR and not _sets_up_for_caller(frame)):
            return frame
    return None


def _sets_up_for_caller(generator: FrameType) -> bool:
    """Whether a generator is a context manager or a fixture, or is delegated to by one."""
    caller = generator.f_back
    while caller is not None and caller.f_code.co_flags & _GENERATOR:
        caller = caller.f_back
    if caller is None:
        return False
    module = str(caller.f_globals.get("__name__"))
    is_pytest = module.startswith(("_pytest.", "pluggy.", "pytest_")) or module.endswith(".pytest_plugin")
    return is_pytest or caller.f_code.co_name in ("__enter__", "__aenter__")
