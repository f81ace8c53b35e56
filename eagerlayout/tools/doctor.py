"""Checks an installation, and names a remedy for each problem."""

from __future__ import annotations

import enum
import importlib
import os
import platform
import site
import sys
import warnings
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

from eagerlayout import native
from eagerlayout.config import cache, settings
from eagerlayout.native.toolchain import BuildError, Compiler

OLDEST_TORCH = "2.11"


class Status(enum.Enum):
    OK = "ok"
    NOTE = "note"  # It works, with less than everything.
    PROBLEM = "PROBLEM"


class Finding(NamedTuple):
    status: Status
    detail: str
    remedy: str = ""


def report() -> bool:
    """Print one line for each check as it ends. True if none found a problem."""
    width = max(map(len, _CHECKS))
    healthy = True
    for name, check in _CHECKS.items():
        finding = _run(check)
        print(f"{finding.status.value:8} {name:{width}}  {finding.detail}", flush=True)
        if finding.remedy:
            print(f"{'':8} {'':{width}}  -> {finding.remedy}", flush=True)
        healthy &= finding.status is not Status.PROBLEM
    return healthy


def _run(check: Callable[[], Finding]) -> Finding:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "eagerlayout")  # The findings say the same.
            return check()
    except BuildError as error:
        return Finding(Status.PROBLEM, error.problem, error.remedy)
    except Exception as error:  # A broken installation is what this tool is for.
        return Finding(Status.PROBLEM, repr(error), "Reinstall eagerlayout and torch, or report this output.")


def _eagerlayout() -> Finding:
    try:
        version = metadata.version("eagerlayout")
    except metadata.PackageNotFoundError:
        version = "not installed; running"
    return Finding(Status.OK, f"{version} in {Path(__file__).parents[1]}")


def _python() -> Finding:
    return Finding(Status.OK, f"{platform.python_version()} on {sys.platform} {platform.machine()}")


def _torch() -> Finding:
    # torch.__version__ compares as a version. ".dev0" admits builds from source, which are pre-releases.
    if torch.__version__ < f"{OLDEST_TORCH}.dev0":
        return Finding(
            Status.PROBLEM, f"{torch.__version__} is too old", f"Install torch {OLDEST_TORCH} or later."
        )
    return Finding(Status.OK, str(torch.__version__))


def _gpu() -> Finding:
    if torch.cuda.is_available():
        names = sorted({torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())})
        return Finding(Status.OK, f"{', '.join(names)} ({torch.cuda.device_count()} visible)")
    if torch.version.cuda is None:
        return Finding(Status.NOTE, "this torch has no CUDA", "To use a GPU, install a CUDA build of torch.")
    return Finding(Status.NOTE, "none found", "If there is one, check `nvidia-smi` and CUDA_VISIBLE_DEVICES.")


def _triton() -> Finding:
    try:
        return Finding(Status.OK, importlib.import_module("triton").__version__)
    except ImportError as error:
        return Finding(
            Status.PROBLEM if torch.cuda.is_available() else Status.NOTE,
            f"unavailable ({error}); layouts and folding work, but no kernels are generated",
            "Install the version of triton that your torch requires.",
        )


def _compiler() -> Finding:
    try:
        return Finding(Status.OK, Compiler.find().version)
    except BuildError as error:
        if native.build.find() is None:
            raise
        return Finding(Status.NOTE, f"{error.problem}, but the extension is built already", error.remedy)


def _cache() -> Finding:
    folder = cache.directory("kernels")
    remedy = "Set EAGERLAYOUT_CACHE_DIR to a writable folder of your own."
    if folder is None:
        return Finding(Status.PROBLEM, f"neither {cache.root()} nor a temporary folder is usable", remedy)
    if folder.parent != cache.root() and cache.is_prebuilt():
        return Finding(Status.OK, f"{cache.root()} is read-only; new kernels go to {folder.parent}")
    if folder.parent != cache.root():
        return Finding(Status.NOTE, f"{cache.root()} is unusable; writing to {folder.parent}", remedy)
    return Finding(Status.OK, f"{cache.root()} ({sum(map(cache.size, cache.all_existing())) / 1e6:.1f} MB)")


def _variables() -> Finding:
    names = sorted(name for name in os.environ if name.startswith("EAGERLAYOUT"))
    detail = " ".join(f"{name}={os.environ[name]}" for name in names) or "none set"
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        settings.Settings.from_environment()
        if settings.flag("EAGERLAYOUT") is False:
            return Finding(Status.NOTE, detail, "eagerlayout is switched off. Unset EAGERLAYOUT to use it.")
    if complaints:
        return Finding(Status.NOTE, detail, " ".join(str(complaint.message) for complaint in complaints))
    return Finding(Status.OK, detail)


def _startup_hook() -> Finding:
    user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    for folder in (*site.getsitepackages(), *user):
        if (hook := Path(folder, "eagerlayout.pth")).is_file():
            return Finding(Status.OK, str(hook))
    return Finding(
        Status.NOTE,
        "missing, so EAGERLAYOUT=1 does nothing",
        "Install eagerlayout into this environment with pip; PYTHONPATH is not enough.",
    )


def _extension() -> Finding:
    return Finding(Status.OK, str(native.import_extension()))


def _self_test() -> Finding:
    if native.MODULE_NAME not in sys.modules:
        return Finding(Status.NOTE, "skipped: it needs the extension")
    if settings.flag("EAGERLAYOUT") is False:
        return Finding(Status.NOTE, "skipped: eagerlayout is switched off")
    if failure := importlib.import_module("eagerlayout.runtime.selfcheck").run():
        remedy = "Run `python -m eagerlayout cache clear`; if it fails again, report this output."
        return Finding(Status.PROBLEM, failure, remedy)
    return Finding(Status.OK, "passed")


_CHECKS = {
    "eagerlayout": _eagerlayout,
    "Python": _python,
    "torch": _torch,
    "GPU": _gpu,
    "Triton": _triton,
    "variables": _variables,
    "start-up hook": _startup_hook,
    "cache": _cache,
    "compiler": _compiler,
    "extension": _extension,
    "self-test": _self_test,
}
