"""`python -m eagerlayout run`."""

import os
import re
import sys

import pytest

from eagerlayout.__main__ import main
from eagerlayout.runtime import process
from eagerlayout.tools import run as command
from tests.processes import run

PROGRAM = """
import os, sys, threading, torch
import sibling

def convolve():
    torch.nn.Conv2d(8, 8, 3)(torch.randn(2, 8, 6, 6)).sum().item()

if __name__ == "__main__":
    print(os.path.basename(sys.argv[0]), *sys.argv[1:], os.environ["EAGERLAYOUT"], flush=True)
    convolve()
    threading.Thread(target=lambda: (threading.main_thread().join(), convolve())).start()
    {ending}
"""


def run_program(folder, ending, *arguments, cwd):
    (folder / "train.py").write_text(PROGRAM.format(ending=ending))
    (folder / "sibling.py").touch()
    variables = {"EAGERLAYOUT_FORCE": 1, "EAGERLAYOUT_CPU_KERNELS": 0}
    return run(sys.executable, "-m", "eagerlayout", "run", *arguments, cwd=cwd, check=False, **variables)


def test_a_script_gets_its_arguments_and_keeps_its_status(tmp_path):
    script, ending = f"{tmp_path.name}/train.py", "os.chdir('/'); sys.exit(3 * os.path.exists(__file__))"
    result = run_program(tmp_path, ending, script, "--explain", "-h", "--", "-m", cwd=tmp_path.parent)
    assert (result.returncode, result.stdout) == (3, "train.py --explain -h -- -m 1\n"), result.stderr
    # The second is on a thread that outlives the script.
    assert re.search(r"^ +2  convolutions in a hidden layout$", result.stderr, re.M)
    assert "train.py:" not in result.stderr


def test_a_module_that_fails_is_still_explained(tmp_path):
    result = run_program(tmp_path, "1 / 0", "--explain", "-m", "train", "x", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "train.py x 1\n"), result.stderr
    _, after_the_traceback = result.stderr.split("ZeroDivisionError")
    assert "in a hidden layout" in after_the_traceback and "train.py:6" in after_the_traceback


def test_the_summary_says_when_nothing_happened(monkeypatch):
    process.start()
    assert "nothing was fused" in command.summary(explains=False)
    monkeypatch.setattr(process, "_runtime", None)
    assert "doctor" in command.summary(explains=False)
    monkeypatch.setenv("EAGERLAYOUT", "0")
    assert "EAGERLAYOUT=0" in command.summary(explains=False)


@pytest.mark.parametrize(
    ("arguments", "message"), [([], "name a script"), (["-m"], "name a script"), (["missing.py"], "no file")]
)
def test_a_missing_program_shows_the_usage(arguments, message, capsys):
    before = dict(os.environ)
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments])
    assert message in capsys.readouterr().err and os.environ == before
