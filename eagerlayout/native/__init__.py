"""The C++ extension, built on first use against the installed torch."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import os
import sys
import threading
import warnings
from pathlib import Path
from types import ModuleType

from eagerlayout.native import build

MODULE_NAME = "_eagerlayout_native"

_lock = threading.Lock()


def load() -> ModuleType | None:
    """The extension, built if need be; None, after one warning, if it cannot be built or loaded."""
    with _lock:
        return _load_once()


@functools.cache
def _load_once() -> ModuleType | None:
    try:
        return import_library(build.build())
    except build.BuildError as error:
        warnings.warn(
            f"eagerlayout is off, and the program runs as stock PyTorch: {error.problem}. {error.remedy}",
            RuntimeWarning,
            stacklevel=3,
        )
        return None


def import_library(path: Path) -> ModuleType:
    """Import a library that `build.build()` returned. Raises BuildError if the loader rejects it."""
    if (module := sys.modules.get(MODULE_NAME)) is not None:
        return module
    loader = importlib.machinery.ExtensionFileLoader(MODULE_NAME, str(path))
    try:
        module = importlib.util.module_from_spec(
            importlib.machinery.ModuleSpec(MODULE_NAME, loader, origin=str(path))
        )
        loader.exec_module(module)
    except ImportError as error:
        raise build.BuildError(
            f"its C++ extension does not load ({error})",
            "Run `python -m eagerlayout cache clear` to build it afresh; if the cache is on a noexec mount, "
            "set EAGERLAYOUT_CACHE_DIR to another folder.",
        ) from error
    sys.modules[MODULE_NAME] = module
    return module


def _renew_lock() -> None:
    """A thread that held the lock during a fork does not exist in the child."""
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
