"""The build, on a tiny stand-in for csrc/ that compiles in a moment."""

import functools
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

from eagerlayout import native
from eagerlayout.native import build, sources
from eagerlayout.native.build import BuildError
from tests.processes import TIMEOUT_SECONDS, environment

SOURCES = {
    "torch_headers.h": "#pragma once\n#include <Python.h>\nstruct DefinedOnce {};\n",
    "number.h": "#pragma once\nconstexpr long kNumber = 42;\n",
    "answer.h": '#pragma once\n#include "torch_headers.h"\n#include "number.h"\nlong answer();\n',
    "answer.cpp": '#include "torch_headers.h"\n#include "answer.h"\nlong answer() { return kNumber; }\n',
    "module.cpp": """#include "torch_headers.h"
        long answer();
        PyMODINIT_FUNC PyInit__eagerlayout_native() {
          static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_eagerlayout_native"};
          PyObject* module = PyModule_Create(&definition);
          PyModule_AddIntConstant(module, "answer", answer());
          return module;
        }""",
}

# Records its arguments, and stalls for as long as a file named "stall" exists.
COMPILER = """#!/bin/sh
echo "$@" >> "{folder}/calls"
while [ "$1" != --version ] && [ -e "{folder}/stall" ]; do touch "{folder}/stalled"; sleep 0.05; done
exec {compiler} "$@"
"""

LOAD = """
import pathlib, sys
from concurrent.futures import ThreadPoolExecutor
from eagerlayout import native
native.sources.PACKAGED = native.sources.CHECKOUT = pathlib.Path(sys.argv[1])
(module,) = set(ThreadPoolExecutor(3).map(lambda _: native.load(), range(3)))
print(module.answer)
"""


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.csrc = folder / "csrc"
        self.cache = folder / "cache folder"
        self.csrc.mkdir()
        for name, text in SOURCES.items():
            (self.csrc / name).write_text(text)
        self.compiler = folder / "compiler"
        self.compiler.write_text(COMPILER.format(folder=folder, compiler=os.environ.get("CXX", "c++")))
        self.compiler.chmod(0o700)

    def build(self):
        return build.build(self.csrc)

    def append(self, name, text="// edited\n"):
        with (self.csrc / name).open("a") as file:
            file.write(text)

    def builds(self):
        """How many there were since the last call."""
        calls = self.folder / "calls"
        count = calls.read_text().count(" -shared ")
        calls.write_text("")
        return count

    def start_loading(self):
        return subprocess.Popen(
            [sys.executable, "-c", LOAD, self.csrc],
            env=environment(),
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def wait_until_stalled(self, process):
        while not (self.folder / "stalled").exists():
            assert process.poll() is None
            time.sleep(0.05)


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path)
    monkeypatch.setenv("EAGERLAYOUT_CACHE_DIR", str(project.cache))
    monkeypatch.setenv("CXX", str(project.compiler))
    monkeypatch.delenv("EAGERLAYOUT_CXXFLAGS", raising=False)
    return project


@pytest.fixture
def load(project, monkeypatch):
    """`native.load` as a new process would find it. Only for failures: a library cannot be unloaded."""
    monkeypatch.setattr(sources, "folder", lambda: project.csrc)
    monkeypatch.setattr(native, "_load_once", functools.cache(native._load_once.__wrapped__))
    monkeypatch.delitem(sys.modules, native.MODULE_NAME, raising=False)
    return native.load


def answer(process):
    return process.communicate(timeout=TIMEOUT_SECONDS)[0].strip()


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def test_builds_once_with_one_progress_line(project, capsys):
    assert build.find(project.csrc) is None
    library = project.build()
    assert project.builds() == 1
    assert project.build() == build.find(project.csrc) == library
    assert (project.folder / "calls").read_text() == ""
    assert list((project.cache / "native").iterdir()) == [library]
    output = capsys.readouterr()
    assert output.out == ""
    assert output.err.count("\n") == 1


def test_an_edit_to_any_file_makes_another_library(project):
    libraries = {project.build()}
    for name in ("module.cpp", "number.h"):
        project.append(name)
        libraries.add(project.build())
    assert len(libraries) == project.builds() == 3


def test_another_torch_gets_another_library(project, monkeypatch):
    project.build()
    monkeypatch.setattr(torch.version, "git_version", "0" * 40)
    assert build.find(project.csrc) is None


def test_extra_flags_are_applied_and_keep_symbols(project, monkeypatch):
    assert b".symtab" not in project.build().read_bytes()
    project.append("answer.cpp", "static_assert(EXTRA == 1 + 2);\n")
    monkeypatch.setenv("EAGERLAYOUT_CXXFLAGS", "-O0 '-DEXTRA=1 + 2'")
    assert b".symtab" in project.build().read_bytes()


def test_library_moves_to_a_machine_with_no_compiler(project, tmp_path, monkeypatch):
    library = project.build()
    shutil.copytree(library.parent, tmp_path / "moved/native")
    shutil.copytree(project.csrc, tmp_path / "moved/csrc")
    monkeypatch.setenv("EAGERLAYOUT_CACHE_DIR", str(tmp_path / "moved"))
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    assert build.build(tmp_path / "moved/csrc") == tmp_path / "moved/native" / library.name


def test_a_damaged_library_is_rebuilt(project):
    library = project.build()
    truncate(library)
    assert build.find(project.csrc) is None
    assert project.build() == build.find(project.csrc) == library
    assert project.builds() == 2


def test_another_library_under_the_same_name_is_rejected(project):
    old = project.build()
    project.append("module.cpp")
    shutil.copy(old, project.build())
    assert build.find(project.csrc) is None


def test_failed_build_shows_the_error_and_leaves_no_library(project):
    project.append("answer.cpp", "#error planted\n")
    with pytest.raises(BuildError, match=r"csrc/answer\.cpp:4.*planted"):
        project.build()
    assert not list(project.cache.rglob("*.so"))


def test_old_builds_are_pruned(project, monkeypatch):
    for limit in ("KEPT_LIBRARIES", "KEPT_LOGS"):
        monkeypatch.setattr(build, limit, 1)
    project.build()
    users_own, abandoned = project.cache / "native/mine.so", project.cache / "builds/.killed.tmp"
    for path in (users_own, abandoned):
        path.touch()
        os.utime(path, (0, 0))
    project.append("torch_headers.h")
    library = project.build()
    assert set((project.cache / "native").iterdir()) == {library, users_own}
    kept = sorted(path.suffix for path in (project.cache / "builds").iterdir())
    assert kept == ["", ".log"]


def test_concurrent_ranks_build_once(project):
    ranks = [project.start_loading() for _ in range(3)]
    assert [answer(rank) for rank in ranks] == ["42"] * 3
    assert project.builds() == 1


def test_killed_build_blocks_nobody(project):
    (project.folder / "stall").touch()
    victim = project.start_loading()
    try:
        project.wait_until_stalled(victim)
        victim.kill()  # Its compiler lives on, as after the out-of-memory killer.
        victim.wait()
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("CXX")
            assert project.build() == build.find(project.csrc)
    finally:
        os.killpg(victim.pid, signal.SIGKILL)
        victim.communicate()


def only_warning(load):
    with pytest.warns(RuntimeWarning, match="stock PyTorch") as caught:
        assert load() is None
        assert load() is None
    (warning,) = caught
    return str(warning.message)


def test_no_compiler_warns_once_with_the_remedy(load, monkeypatch):
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", "")
    assert "Install a C++20 compiler" in only_warning(load)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "'unclosed"])
def test_bad_cxx_warns_once(load, monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    assert "CXX" in only_warning(load)


def test_failed_build_warns_once_and_names_the_log(project, load):
    project.append("torch_headers.h", "#error planted\n")
    message = only_warning(load)
    (log,) = project.cache.rglob("*.log")
    assert str(log) in message
    assert "planted" in log.read_text()


def test_library_that_does_not_load_warns_once(project, load):
    (project.csrc / "answer.cpp").unlink()
    assert "undefined symbol" in only_warning(load)


def test_missing_sources_warn_once(project, load):
    shutil.rmtree(project.csrc)
    assert "Reinstall" in only_warning(load)
