"""`set_enabled()`: one outermost block on every thread. `EAGERLAYOUT=1` sets the same switch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from typing_extensions import Unpack

import _eagerlayout_threads

from ..config.settings import Options
from . import scope


def set_enabled(enabled: bool, /, **options: Unpack[Options]) -> None:
    """Turns eagerlayout on or off for the whole process, until the next call.

    It applies at once on this thread, on each thread that starts later, and from each `ThreadPoolExecutor`
    worker's next job. Any other thread that is already running stays as it is.

    Blocks of `enable()` and `disable()` override it. The options are those of `enable()`.
    """
    checked = scope.checked_options(enabled, options)
    _eagerlayout_threads.cover(None if checked is None else lambda: scope.Scope(checked).cover_thread())


@contextlib.contextmanager
def stock_eager() -> Iterator[None]:
    """As `disable()`, but also overrides the process's switch, and the blocks that are entered meanwhile."""
    with scope.disable():
        previous = _eagerlayout_threads.cover(None)
        try:
            with scope.ignoring_blocks():
                yield
        finally:
            _eagerlayout_threads.cover(previous)
