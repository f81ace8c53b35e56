import os
import re
import sys
import tempfile
import types

import pytest

from eagerlayout import native
from eagerlayout.__main__ import main
from eagerlayout.config import cache
from eagerlayout.native import sources
from tests.processes import run


@pytest.fixture
def root(tmp_path, monkeypatch):
    """An empty cache, and no way to reach the real one."""
    monkeypatch.setenv("EAGERLAYOUT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / "cache"


@pytest.fixture
def no_compiler(root, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.delitem(sys.modules, native.MODULE_NAME, raising=False)


@pytest.fixture
def selfcheck(root, monkeypatch):
    """A built extension, and a self-test whose verdict the test chooses."""
    module = types.SimpleNamespace(run=lambda: None)
    monkeypatch.delenv("EAGERLAYOUT", raising=False)
    monkeypatch.setitem(sys.modules, "eagerlayout.runtime.selfcheck", module)
    extension = types.SimpleNamespace(__file__=root / "library.so")
    monkeypatch.setitem(sys.modules, native.MODULE_NAME, extension)
    monkeypatch.setattr(native.build, "find", lambda: root / "library.so")
    return module


def test_doctor_passes_on_a_healthy_machine_with_no_gpu():
    output = run(sys.executable, "-m", "eagerlayout", "doctor", CUDA_VISIBLE_DEVICES="").stdout
    assert re.search(r"^ok +self-test +passed$", output, re.MULTILINE)


def test_build_prints_the_library():
    assert run(sys.executable, "-m", "eagerlayout", "build").stdout.strip() == str(native.build.find())


def test_doctor_names_the_remedy_for_a_missing_compiler(no_compiler, capsys):
    assert main(["doctor"]) == 1
    assert re.search(r"PROBLEM +compiler .*\n +-> Install a C\+\+20 compiler", capsys.readouterr().out)


def test_doctor_needs_no_compiler_once_the_extension_is_built(selfcheck, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert main(["doctor"]) == 0
    assert "built already" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("verdict", "text"), [(lambda: "planted", "planted"), (lambda: 1 / 0, "ZeroDivision")]
)
def test_doctor_reports_a_failed_self_test(selfcheck, capsys, verdict, text):
    selfcheck.run = verdict
    assert main(["doctor"]) == 1
    assert re.search(f"PROBLEM +self-test +{text}", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("name", "value", "text"),
    [
        ("EAGERLAYOUT", "0", "switched off"),
        ("EAGERLAYOUT_FUSION", "perhaps", "ignoring EAGERLAYOUT_FUSION"),
        ("EAGERLAYOUT_CACHE_DIR", os.path.join(__file__, "cache"), "is unusable"),
    ],
)
def test_doctor_notes_what_is_not_fatal(selfcheck, monkeypatch, capsys, name, value, text):
    monkeypatch.setenv(name, value)
    assert main(["doctor"]) == 0
    assert text in capsys.readouterr().out


def test_failed_build_shows_the_compiler_output(root, tmp_path, monkeypatch, capsys):
    (tmp_path / "module.cpp").write_text("#error planted\n")
    monkeypatch.setattr(sources, "folder", lambda: tmp_path)
    monkeypatch.delitem(sys.modules, native.MODULE_NAME, raising=False)
    assert main(["build"]) == 1
    assert "planted" in capsys.readouterr().err


def test_cache_show_and_clear(root, capsys):
    (cache.directory("kernels") / "entry").write_bytes(bytes(1_500_000))
    assert main(["cache"]) == 0
    assert capsys.readouterr().out.strip() == f"1.5 MB  {root / 'kernels'}"
    assert main(["cache", "clear"]) == 0
    assert not list(root.iterdir())
    assert main(["cache", "show"]) == 0
    assert "Nothing is cached" in capsys.readouterr().out


def test_clear_spares_a_folder_that_may_be_a_project(root, capsys):
    kernels = cache.directory("kernels")
    (root / "train.py").touch()
    assert main(["cache", "clear"]) == 1
    assert "--force" in capsys.readouterr().err
    assert kernels.exists()
    assert main(["cache", "clear", "--force"]) == 0
    assert [path.name for path in root.iterdir()] == ["train.py"]


@pytest.mark.parametrize("arguments", [[], ["repair"], ["cache", "wipe"]])
def test_bad_command_shows_the_usage(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "usage: python -m eagerlayout" in capsys.readouterr().err
