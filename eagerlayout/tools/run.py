"""`python -m eagerlayout run`: an unedited program, with eagerlayout on and a summary at its end."""

from __future__ import annotations

import atexit
import contextlib
import os
import runpy
import sys
from collections.abc import Sequence

from ..config.settings import flag
from ..runtime import process, process_switch
from .explain import explain


def run(program: str, arguments: Sequence[str], *, is_module: bool, explains: bool) -> None:
    """Runs a script or a module as Python would. Its exceptions pass, and so its exit status."""
    if flag("EAGERLAYOUT", True):
        os.environ["EAGERLAYOUT"] = "1"  # For the processes that it starts.
    recording = contextlib.ExitStack()
    report = recording.enter_context(explain()) if explains else None
    owner = os.getpid()

    # At exit, the program's other threads have ended too.
    @atexit.register
    def summarise() -> None:
        if os.getpid() == owner:
            recording.close()
            print(summary(explains), *([] if report is None else [report]), sep="\n", file=sys.stderr)

    process_switch.set_enabled(True)
    sys.argv = [program, *arguments]
    if is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        # In place of the working folder, which `python -m` put there.
        if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
            sys.path[0] = os.path.dirname(os.path.realpath(program))
        # As in Python, `__file__` is absolute: scripts change to its folder.
        runpy.run_path(os.path.abspath(program), run_name="__main__")


def summary(explains: bool) -> str:
    if process.current() is None:
        return f"eagerlayout was off, and the program ran as stock PyTorch: {process.why_off()}."
    stats = process.stats()
    gains = {
        "ops fused": stats.fused_ops,
        "fused kernels launched": stats.launches,
        "convolutions in a hidden layout": stats.hidden_convs,
        "convolutions folded": stats.folds,
    }
    costs = {
        "copies back to eager's layout": stats.restores,
        "graphs run op by op, with no kernel ready": stats.replays,
        "waits for the launch thread": stats.waits,
    }
    outcome = "what it did" if any(gains.values()) else "nothing was fused, folded or given another layout"
    lines = [f"eagerlayout: {outcome} in this process"]
    lines += [f"{count:>12,}  {name}" for name, count in (gains | costs).items() if count]
    hint = "" if explains else "`run --explain` says what was in the way. "
    return "\n".join([*lines, f"{hint}`eagerlayout.compare(step)` measures the speed-up."])
