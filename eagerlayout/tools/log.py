"""`EAGERLAYOUT_LOG=1`: the report of `explain()` for a whole program, through the logger "eagerlayout"."""

from __future__ import annotations

import atexit
import logging
import multiprocessing
import os
import threading
import time

from ..config.settings import flag
from .explain import Recorder

# A job that is killed runs no exit handlers, so the report is also logged this often while it gains entries.
INTERVAL_SECONDS = 60.0

_logger = logging.getLogger("eagerlayout")


def start_if_asked() -> None:
    if not flag("EAGERLAYOUT_LOG"):
        return
    if _logger.level == logging.NOTSET:
        _logger.setLevel(logging.INFO)
    recorder = Recorder()
    recorder.start()
    # A listener may not log: a thread that holds a handler's lock may be awaiting the runtime's.
    threading.Thread(target=_log_changes, args=(recorder,), name="eagerlayout-log", daemon=True).start()
    atexit.register(_log_at_exit, recorder, os.getpid())


def _log_changes(recorder: Recorder) -> None:
    logged = 0
    while True:
        time.sleep(INTERVAL_SECONDS)
        if len(recorder) > logged:
            logged = len(recorder)
            _log(recorder)


def _log_at_exit(recorder: Recorder, process: int) -> None:
    recorder.stop()
    is_idle_worker = multiprocessing.parent_process() is not None and not len(recorder)
    if os.getpid() == process and not is_idle_worker:
        _log(recorder)


def _log(recorder: Recorder) -> None:
    # Decided late, since the program configures logging after its imports, if at all.
    fallback = logging.NullHandler() if _logger.hasHandlers() else logging.StreamHandler()
    _logger.addHandler(fallback)
    try:
        _logger.info("%s", recorder.report())
    finally:
        _logger.removeHandler(fallback)
