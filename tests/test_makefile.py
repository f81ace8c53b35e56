"""`make test`. test_install.py has `make wheel`, and tools/test_compare.py the demo."""

import os
import sys

import joblib

from tests.processes import REPOSITORY, run

# It reports on the worker that runs it.
PROBE = """
import os

def test_probe():
    assert (os.environ["PYTEST_XDIST_WORKER_COUNT"], os.environ["OMP_NUM_THREADS"]) == ("{workers}", "1")
"""


def test_make_test_starts_a_worker_of_one_thread_for_each_core(tmp_path, monkeypatch):
    # Each worker imports torch, so the machine is made to look small.
    workers = min(2, joblib.cpu_count())
    (tmp_path / "test_probe.py").write_text(PROBE.format(workers=workers))
    for name in [name for name in os.environ if name.startswith(("OMP_NUM_", "PYTEST_XDIST_", "MAKEFLAGS"))]:
        monkeypatch.delenv(name)
    arguments = f"PYTEST_ARGS=-p tests.conftest {tmp_path}"
    result = run("make", "test", f"PYTHON={sys.executable}", arguments, cwd=REPOSITORY, LOKY_MAX_CPU_COUNT=2)
    assert "1 passed" in result.stdout
