"""The build, on a tiny stand-in for csrc/ that compiles in a moment."""

import functools
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import joblib
import pytest
import torch

from eagerlayout import native
from eagerlayout.codegen.source import Binary, KernelSource
from eagerlayout.compile.disk_cache import DiskCache
from eagerlayout.config import memory
from eagerlayout.native import artifacts, build, progress, sources, toolchain, units
from eagerlayout.native.build import BuildError
from tests.processes import TIMEOUT_SECONDS, environment, run, run_python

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

# It imports first, since the other user may have no access to this Python's own files.
AS_ANOTHER_USER = """
import os, pathlib, sys, tempfile, warnings
from eagerlayout import native
from eagerlayout.compile.disk_cache import DiskCache
from eagerlayout.codegen.source import Binary, KernelSource
from eagerlayout.tools import doctor
native.sources.PACKAGED = native.sources.CHECKOUT = pathlib.Path({csrc!r})
native.build.find()
os.setgroups([])
os.setgid({user})
os.setuid({user})
tempfile.tempdir = {temporary!r}
"""
USER = 54321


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


def test_builds_once_and_says_so_on_stderr(project, capsys):
    assert build.find(project.csrc) is None
    library = project.build()
    assert project.builds() == 1
    assert project.build() == build.find(project.csrc) == library
    assert (project.folder / "calls").read_text() == ""
    assert list((project.cache / "native").iterdir()) == [library]
    output = capsys.readouterr()
    assert output.out == ""
    assert re.fullmatch(r"eagerlayout: building .*\n(.*\n)*eagerlayout: built in \d+ s\n", output.err)


@pytest.mark.parametrize(("on_terminal", "separator"), [(False, "\n"), (True, "\r")])
def test_progress_is_shown_in_lines_or_in_place(project, monkeypatch, capsys, on_terminal, separator):
    monkeypatch.setattr(progress, "TERMINAL_SECONDS" if on_terminal else "LOG_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: on_terminal)
    project.build()
    shown = capsys.readouterr().err
    assert re.search(rf"compiling: 0 of \d parts done \(\d+ s\){separator}", shown)
    assert re.search(rf"optimising \(\d+ s\){separator}", shown)


@pytest.mark.parametrize(
    ("cores", "gigabytes", "parts", "link_jobs"),
    [(2, 64, 1, 2), (16, 64, 2, 16), (16, 3, 1, 12), (16, 0, 1, 1)],
)
def test_the_build_uses_the_cores_that_there_is_memory_for(
    project, monkeypatch, cores, gigabytes, parts, link_jobs
):
    monkeypatch.setattr(joblib, "cpu_count", lambda: cores)
    monkeypatch.setattr(memory, "available_bytes", lambda: gigabytes * 10**9)
    project.build()
    calls = (project.folder / "calls").read_text()
    assert calls.count(" -c ") == parts
    assert re.search(f" -flto={link_jobs} .* -shared ", calls)


def test_commands_run_at_the_same_time(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    commands = [["timeout", "60", "sh", "-c", each] for each in ("cat pipe", "echo met > pipe; exit 1")]
    assert toolchain.run_together(commands, tmp_path, lambda _: None) == [(True, "met\n"), (False, "")]


@pytest.mark.parametrize("count", [1, 3, units.MAX_UNITS])
def test_each_source_is_in_one_unit(count):
    files = sources.read(sources.CHECKOUT)
    divided = units.divide(files, count)
    assert len(divided) == count
    assert re.findall('"csrc/(.*)"', "".join(divided)) == [name for name in files if name.endswith(".cpp")]


def test_a_compiler_with_no_link_time_optimisation_builds_one_unit(project):
    text = project.compiler.read_text()
    project.compiler.write_text(text.replace("exec ", 'case "$*" in *-flto*) exit 1;; esac\nexec '))
    assert project.build() == build.find(project.csrc)
    assert project.builds() == 1


def test_a_wheels_library_serves_only_its_own_torch_and_machine(project, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "PREBUILT", tmp_path / "prebuilt")
    build.PREBUILT.mkdir()
    packaged = Path(shutil.move(project.build(), build.PREBUILT))
    packaged.chmod(0o664)  # As an installer leaves it under a umask of 002.
    assert (project.build(), project.builds()) == (packaged, 1)

    def load(file):
        if file.name == str(packaged):
            raise ImportError("it needs a newer glibc")

    assert build.build(project.csrc, load=load).parent == project.cache / "native"
    monkeypatch.setattr(torch.version, "git_version", "0" * 40)
    assert (project.build().parent, project.builds()) == (project.cache / "native", 2)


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
    (project.csrc / "number.h").write_text(SOURCES["number.h"].replace("42", "43"))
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


def test_library_that_never_loads_warns_and_is_built_once_for_each_compiler(project, load, monkeypatch):
    (project.csrc / "answer.cpp").unlink()
    for _ in range(2):
        native._load_once.cache_clear()
        message = only_warning(load)
        assert "undefined symbol" in message and str(project.cache) in message
    assert project.builds() == 1
    monkeypatch.setenv("CXX", f"{project.compiler} -O1")
    native._load_once.cache_clear()
    only_warning(load)
    assert project.builds() == 1


def plant_unloadable(project):
    """An intact library that the loader rejects, in place of the one that was built."""
    library = project.build()
    library.unlink()
    project.builds()
    return artifacts.store(b"for another machine", library.parent, library.name.partition("-")[0])


def test_a_cached_library_that_does_not_load_is_rebuilt_once(project):
    foreign = plant_unloadable(project)
    ranks = [project.start_loading() for _ in range(2)]
    assert [answer(rank) for rank in ranks] == ["42"] * 2
    assert project.builds() == 1
    assert foreign.exists()


def test_a_library_that_does_not_load_and_no_compiler_names_both(project, load, monkeypatch):
    plant_unloadable(project)
    monkeypatch.setenv("CXX", "no-such-compiler")
    message = only_warning(load)
    assert "does not load" in message and "Install a C++20 compiler" in message


def test_old_and_new_nodes_share_a_cache(project, tmp_path):
    """Each node has its own release of a system library, with versioned symbols as glibc has."""
    (tmp_path / "system.cpp").write_text('extern "C" long system_call() { return 42; }')
    versions = {"old": "V1 { system_call; };", "new": "V1 { system_call; }; V2 {} V1;"}
    (tmp_path / "new.cpp").write_text("""
        extern "C" long current() { return 43; }
        extern "C" long former() { return 42; }
        asm(".symver current, system_call@@V2; .symver former, system_call@V1");
    """)
    for node, source in (("old", "system.cpp"), ("new", "new.cpp")):
        (tmp_path / node).mkdir()
        (tmp_path / node / "versions").write_text(versions[node])
        flags = ("-shared", "-fPIC", f"-Wl,--version-script={node}/versions", "-o", f"{node}/libsystem.so")
        run(project.compiler, source, *flags, cwd=tmp_path)
    project.builds()
    (project.csrc / "answer.cpp").write_text(
        'extern "C" long system_call();\nlong answer() { return system_call(); }\n'
    )

    def start_on(node):
        folders = dict.fromkeys(("LIBRARY_PATH", "LD_LIBRARY_PATH"), tmp_path / node)
        compiler = f"{project.compiler} -Wl,--no-as-needed -lsystem"
        return int(run(sys.executable, "-c", LOAD, project.csrc, CXX=compiler, **folders).stdout)

    assert start_on("new") == 43
    (newer,) = (project.cache / "native").iterdir()
    assert (start_on("old"), project.builds()) == (42, 2)
    assert (start_on("old"), project.builds()) == (42, 0)
    assert newer.exists()
    newer.unlink()
    assert (start_on("new"), project.builds()) == (42, 0)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
class TestImageBuiltAsRoot:
    @pytest.fixture
    def image(self, monkeypatch):
        """Not under `tmp_path`, which is closed to other users."""
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            image = Project(folder)
            (folder / "tmp").mkdir()
            (folder / "tmp").chmod(0o1777)
            for path in (folder, image.csrc, *image.csrc.iterdir()):
                path.chmod(0o755)
            image.cache = folder / "opt/cache"
            monkeypatch.setenv("EAGERLAYOUT_CACHE_DIR", str(image.cache))
            umask = os.umask(0o077)
            try:
                image.library = image.build()
                DiskCache("tools").store(KernelSource("old", "", (), 4), 90, Binary("old", b"", 0, 4, 0))
            finally:
                os.umask(umask)
            yield image

    def run_as_user(self, image, script):
        prologue = AS_ANOTHER_USER.format(
            csrc=str(image.csrc), temporary=str(image.folder / "tmp"), user=USER
        )
        return run_python(prologue + textwrap.dedent(script), CXX="no-such-compiler")

    def test_its_user_needs_no_build_and_gets_no_warning(self, image):
        script = """
            warnings.simplefilter("error")
            print(native.load().answer, doctor._cache().status.value)
            old, new = (KernelSource(name, "", (), 4) for name in ("old", "new"))
            DiskCache("tools").store(new, 90, Binary("new", b"", 0, 4, 0))
            print(*(DiskCache("tools").load(source, 90).name for source in (old, new)))
        """
        result = self.run_as_user(image, script)
        assert (result.stdout.split(), result.stderr) == (["42", "ok", "old", "new"], "")

    def test_what_another_user_could_have_written_is_not_found(self, image):
        library, folder = image.library, image.library.parent
        script = "print(native.build.find() is not None)"
        for path in (library, folder):
            mode = path.stat().st_mode
            path.chmod(mode | 0o020)
            assert build.find(image.csrc) is None
            path.chmod(mode)
            os.chown(path, USER + 1, -1)
            assert build.find(image.csrc) is None
            assert self.run_as_user(image, script).stdout == "False\n"
            os.chown(path, 0, -1)
        assert build.find(image.csrc) == library


def test_the_file_that_was_checked_is_the_one_that_is_loaded(project):
    library = project.build()
    script = f"""
        import pathlib, sys
        from eagerlayout import native
        library = pathlib.Path({str(library)!r})
        file = native.artifacts.open_intact(library)
        library.unlink()
        library.write_text("replaced")
        native._import_library(file)
        print(sys.modules[native.MODULE_NAME].answer)
    """
    assert run_python(script).stdout == "42\n"


def test_missing_sources_warn_once(project, load):
    shutil.rmtree(project.csrc)
    assert "Reinstall" in only_warning(load)
