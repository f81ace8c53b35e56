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
from typing import BinaryIO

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
        import_extension()
    except build.BuildError as error:
        warnings.warn(
            f"eagerlayout is off, and the program runs as stock PyTorch: {error.problem}. {error.remedy}",
            RuntimeWarning,
            stacklevel=3,
        )
        return None
    return sys.modules[MODULE_NAME]


def import_extension(*, verbose: bool = False) -> Path:
    """Import the extension as `MODULE_NAME`, built if need be, and return its library. Raises BuildError."""
    if MODULE_NAME not in sys.modules:
        build.build(load=_import_library, verbose=verbose)
    return Path(str(sys.modules[MODULE_NAME].__file__))


def _import_library(file: BinaryIO) -> None:
    # This names the very file that was checked, whatever has become of its path. The descriptor is never
    # closed, because the loader would take the next file to get its number for this one.
    origin = f"{os.path.realpath('/proc/self')}/fd/{os.dup(file.fileno())}"
    loader = importlib.machinery.ExtensionFileLoader(MODULE_NAME, origin)
    try:
        module = importlib.util.module_from_spec(
            importlib.machinery.ModuleSpec(MODULE_NAME, loader, origin=origin)
        )
        loader.exec_module(module)
    except ImportError as error:
        raise ImportError(str(error).replace(origin, str(file.name))) from error
    module.__file__ = str(file.name)
    sys.modules[MODULE_NAME] = module


def _renew_lock() -> None:
    """A thread that held the lock during a fork does not exist in the child."""
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
