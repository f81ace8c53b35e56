"""Finds the line of the user's program that led to the current op."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from types import FrameType

import torch

import _eagerlayout_threads

_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    contextlib.__file__,
    _eagerlayout_threads.__file__,
)


def current() -> str:
    """Such as "/src/train.py:12", followed in a backward pass by the autograd node: " (ReluBackward0)".

    Touches no tensor, so it may be called under the runtime's lock. Empty if there is no such line.
    """
    line = _innermost_line(sys._getframe())
    node = torch._C._current_autograd_node()
    if node is None:
        return line
    return f"{line or _line_awaiting_backward()} ({node.name().rpartition('::')[2]})".lstrip()


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_users(frame: FrameType) -> bool:
    is_library = frame.f_code.co_filename.startswith(_LIBRARIES)
    return not is_library and frame.f_globals.get("__name__") != "_eagerlayout_autostart"


def _innermost_line(innermost: FrameType) -> str:
    for frame in filter(is_users, outwards(innermost)):
        return f"{frame.f_code.co_filename}:{frame.f_lineno}"
    return ""


def _line_awaiting_backward() -> str:
    """Autograd's device threads have no Python callers. With several candidates, none is named."""
    lines = {
        _innermost_line(frame)
        for frame in sys._current_frames().values()
        if frame.f_code.co_name == "_engine_run_backward"
    }
    return lines.pop() if len(lines) == 1 else ""
