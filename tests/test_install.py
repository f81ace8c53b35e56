"""Each way to install, in a virtual environment that borrows this one's packages and reaches no index."""

import functools
import shutil
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

import eagerlayout
from tests.processes import REPOSITORY, run, run_python

pytest.importorskip("build")
pytest.importorskip("hatchling")

UNEDITED_SCRIPT = """
import sys, torch
torch.nn.Conv2d(8, 8, 3)(torch.randn(2, 8, 6, 6)).sum().backward()
eagerlayout = sys.modules["eagerlayout"]
assert eagerlayout.stats().hidden_convs > 0
print(eagerlayout.__file__)
"""


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A committed copy of the working tree."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in ("eagerlayout", "csrc"):
        shutil.copytree(REPOSITORY / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in REPOSITORY.iterdir():
        if path.is_file() and path.name != ".git":
            shutil.copy(path, folder)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (("init",), ("add", "."), (*identity, "commit", "--message=test")):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def dist(checkout, tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, checkout, cwd=folder)
    return folder


class Environment:
    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "venv", symlinks=True)
        self.python = folder / "venv/bin/python"
        self.site = next(folder.glob("venv/lib/python*/site-packages"))
        borrowed = folder / "borrowed"
        borrowed.mkdir()
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "eagerlayout" not in entry.name:
                (borrowed / entry.name).symlink_to(entry)
        (self.site / "borrowed.pth").write_text(f"{borrowed}\n")

    def pip(self, *arguments):
        return run(self.python, "-m", "pip", "--isolated", *arguments, cwd=self.folder, PYTHONPATH="")

    def run(self, script, **variables):
        return run_python(script, python=self.python, cwd=self.folder, PYTHONPATH="", **variables)


def test_wheel_is_pure_and_complete(dist):
    (wheel,) = dist.glob("*-py3-none-any.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {
        f"eagerlayout/{path.relative_to(REPOSITORY)}" for path in (REPOSITORY / "csrc").rglob("*.*")
    } <= names
    packaged = (path for path in REPOSITORY.glob("eagerlayout/**/*.*") if "__pycache__" not in path.parts)
    assert {"eagerlayout/py.typed", *(str(path.relative_to(REPOSITORY)) for path in packaged)} <= names
    assert wheel.name.startswith(f"eagerlayout-{eagerlayout.__version__}-")
    top_level = {name.split("/")[0] for name in names if ".dist-info" not in name}
    assert top_level == {
        "eagerlayout",
        "eagerlayout.pth",
        "_eagerlayout_autostart.py",
        "_eagerlayout_threads.py",
    }


@pytest.mark.parametrize(
    "way", ["wheel", "editable", *(pytest.param(way, marks=pytest.mark.slow) for way in ("sdist", "git"))]
)
def test_install_run_and_uninstall(way, checkout, dist, tmp_path):
    requirement = {
        "wheel": list(dist.glob("*.whl")),
        "sdist": list(dist.glob("*.tar.gz")),
        "git": [f"git+{checkout.as_uri()}"],
        "editable": ["--editable", checkout],
    }[way]
    environment = Environment(tmp_path)
    before = set(environment.site.iterdir())

    # With no index, this succeeds only if the torch and Triton that are there will do.
    environment.pip("install", "--no-index", "--no-build-isolation", *requirement)
    added = {path.name for path in set(environment.site.iterdir()) - before}
    assert {name for name in added if "eagerlayout" not in name} <= {"__pycache__"}

    result = environment.run(UNEDITED_SCRIPT, EAGERLAYOUT=1, EAGERLAYOUT_FORCE=1)
    assert Path(result.stdout.strip()).parent.parent == (checkout if way == "editable" else environment.site)
    environment.run("import sys; assert 'torch' not in sys.modules", EAGERLAYOUT=1)

    environment.pip("uninstall", "--yes", "eagerlayout")
    assert not list(environment.site.rglob("*eagerlayout*"))
    assert environment.run("pass", EAGERLAYOUT=1).stderr == ""


@pytest.fixture(scope="module")
def run_in_slim_image(checkout, tmp_path_factory):
    """Runs a script where the platform wheel is installed, with no compiler and an empty cache."""
    run("make", "wheel", f"PYTHON={sys.executable}", cwd=checkout, PYTHONPATH="")
    (wheel,) = checkout.glob("dist/*-cp3*-linux_*.whl")
    folder = tmp_path_factory.mktemp("slim")
    environment = Environment(folder)
    environment.pip("install", "--no-index", "--no-deps", wheel)
    nothing = {"PATH": "", "CC": "", "CXX": "", "EAGERLAYOUT_CACHE_DIR": folder / "cache", "TMPDIR": folder}
    return functools.partial(environment.run, EAGERLAYOUT=1, EAGERLAYOUT_FORCE=1, **nothing)


def test_platform_wheel_needs_no_compiler_and_no_cache(run_in_slim_image):
    result = run_in_slim_image(UNEDITED_SCRIPT + "print(sys.modules['_eagerlayout_native'].__file__)")
    package, library = map(Path, result.stdout.splitlines())
    assert package.parent.parent.name == "site-packages"
    assert library.parent == package.parent / "native/prebuilt"
    assert "eagerlayout" not in result.stderr


@pytest.mark.gpu
def test_platform_wheel_fuses_on_a_gpu_with_no_compiler(run_in_slim_image):
    result = run_in_slim_image("""
        import torch, eagerlayout
        print((torch.ones(8).cuda() * 2 + 1).sum().item(), eagerlayout.stats().launches > 0)
    """)
    assert result.stdout.split() == ["24.0", "True"], result.stderr
