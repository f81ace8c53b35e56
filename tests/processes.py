"""Running Python in a fresh process, for what happens once in a process's life."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
TIMEOUT_SECONDS = 900  # The first process may have to build the extension.


def environment(**variables):
    """This process's variables without eagerlayout's switches, plus `variables`."""
    kept = ("EAGERLAYOUT_CACHE_DIR", "EAGERLAYOUT_CXXFLAGS")  # So that a built extension is reused.
    inherited = {k: v for k, v in os.environ.items() if k in kept or not k.startswith("EAGERLAYOUT")}
    return inherited | {"PYTHONPATH": str(REPOSITORY)} | {k: str(v) for k, v in variables.items()}


def run(*command, cwd=None, check=True, **variables):
    result = subprocess.run(
        [str(part) for part in command],
        cwd=cwd,
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert result.returncode == 0 or not check, result.stdout + result.stderr
    return result


def run_python(script, *options, python=sys.executable, **keywords):
    return run(python, *options, "-c", textwrap.dedent(script), **keywords)
