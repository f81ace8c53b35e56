"""What a build shows on stderr."""

from __future__ import annotations

import contextlib
import sys
import time

# A terminal's line is rewritten in place. A log or a notebook gets a new line, and so fewer.
TERMINAL_SECONDS = 1.0
LOG_SECONDS = 10.0

_CLEAR_LINE = "\r\x1b[K"


def say(message: str, end: str = "\n") -> None:
    # A closed stderr is no reason to fail a build, and with none at all `print` would write to stdout.
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):
            print(message, end=end, file=sys.stderr, flush=True)


class Progress:
    """A context manager that shows the stage of a build and the time that it has taken."""

    def __enter__(self) -> Progress:
        self._started = self._shown = time.monotonic()
        self._on_terminal = False
        # A program may have put any object with `write` in the place of stderr.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            self._on_terminal = sys.stderr.isatty()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._on_terminal:
            say(_CLEAR_LINE, end="")
        if error_type is None:
            say(f"eagerlayout: built in {time.monotonic() - self._started:.0f} s")

    def show(self, stage: str) -> None:
        now = time.monotonic()
        if now - self._shown >= (TERMINAL_SECONDS if self._on_terminal else LOG_SECONDS):
            self._shown = now
            line = f"eagerlayout: {stage} ({now - self._started:.0f} s)"
            if self._on_terminal:
                say(_CLEAR_LINE + line, end="")
            else:
                say(line)
