"""Carries the process-wide switch to every thread.

Only a thread itself can enter a dispatch mode, and only where none of torch's calls is under way. So a thread
catches up with the switch when it starts, and before each job that it takes from a `ThreadPoolExecutor`.

This module stands outside the package because `EAGERLAYOUT=1` needs it before torch is imported.
"""

from __future__ import annotations

import atexit
import functools
import threading
from collections.abc import Callable
from typing import Any

# Enters a block on the calling thread, and returns the function that leaves it.
Enter = Callable[[], Callable[[], object]]

_wanted: Enter | None = None
# `entered` is the `Enter` that the thread has called, and what it returned.
_thread = threading.local()


def cover(enter: Enter | None) -> Enter | None:
    """Has each thread call `enter`, and this one at once. None turns the switch off. Returns the last one."""
    global _wanted
    if enter is not None:
        watch_threads()
        _watch_pools()
    # First, so that no other thread meets what this raises.
    _change_to(enter)
    # Last, so that the main thread leaves before the runtime, which `enter` may have started, shuts down.
    atexit.unregister(_change_to)
    atexit.register(_change_to, None)
    previous, _wanted = _wanted, enter
    return previous


def catch_up() -> None:
    _change_to(_wanted)


def _change_to(enter: Enter | None) -> None:
    current, leave = getattr(_thread, "entered", (None, None))
    if current is enter:
        return
    if leave is not None:
        del _thread.entered
        leave()
    if enter is not None:
        _thread.entered = enter, enter()


@functools.cache
def watch_threads() -> None:
    """Threads that start from now on catch up first, and leave their block when they end."""
    start = threading.Thread.start

    @functools.wraps(start)
    def start_covered(self: threading.Thread) -> None:
        if self.ident is None and not self.name.startswith("eagerlayout"):
            _wrap_run(self)
        start(self)

    threading.Thread.start = start_covered  # type: ignore[method-assign]


def _wrap_run(thread: threading.Thread) -> None:
    """Subclasses override `run`, so it is wrapped on the instance, and only until it is called."""
    run, attributes = thread.run, vars(thread)
    was_on_instance = "run" in attributes

    def run_covered() -> None:
        if was_on_instance:
            attributes["run"] = run
        else:
            attributes.pop("run", None)
        catch_up()
        try:
            run()
        finally:
            _change_to(None)

    attributes["run"] = run_covered


@functools.cache
def _watch_pools() -> None:
    """Reaches workers that were running before the switch was last set."""
    from concurrent.futures import thread as pools  # Too slow to import in every Python that starts.

    run = pools._WorkItem.run

    @functools.wraps(run)
    def run_covered(*arguments: Any) -> None:
        catch_up()
        run(*arguments)

    pools._WorkItem.run = run_covered  # type: ignore[assignment]
