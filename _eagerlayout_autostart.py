"""Makes `EAGERLAYOUT=1 python train.py` work. eagerlayout.pth calls `install()` while Python starts.

Once the program has imported torch, `eagerlayout.set_enabled(True)` is called, and the main thread follows
even if another imported it. This module stands outside the package because importing the package imports
torch.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import _eagerlayout_threads

_PACKAGE = "eagerlayout"
_WATCHED = ("torch", _PACKAGE)
# Off must import nothing. Any other value is judged by `settings.flag` once that can be imported.
_OFF = ("", "0", "false", "off", "no")

_installed = False
_thread = threading.local()  # `searching` is set while the thread asks the other finders.
_pending_call: object = None  # The interpreter holds only a raw pointer to it.


def install() -> None:
    """Wait for torch to be imported. Idempotent, since Python may read a .pth file twice."""
    global _installed
    if _installed or os.environ.get("EAGERLAYOUT", "").strip().lower() in _OFF or _is_own_command():
        return
    _installed = True
    # Now, so that a thread which imports torch also leaves its block when it ends.
    _eagerlayout_threads.watch_threads()
    if "torch" in sys.modules:  # Another start-up hook has imported it.
        _activate()
    else:
        sys.meta_path.insert(0, _ImportWatcher())


def _is_own_command() -> bool:
    """Whether this is `python -m eagerlayout ...`, which must not build before it clears or diagnoses."""
    return sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)].partition(".")[0] == _PACKAGE


class _ImportWatcher:
    """A meta path finder that activates once torch is imported and eagerlayout is not half imported."""

    def __init__(self) -> None:
        self.importing: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _WATCHED or getattr(_thread, "searching", False):
            return None
        _thread.searching = True  # Other finders delegate too, and would come back here.
        try:
            for finder in list(sys.meta_path):
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _WatchedLoader(spec.loader, self)  # type: ignore[assignment]
                    return spec
        finally:
            _thread.searching = False
        return None

    def imported(self) -> None:
        if not self.importing and "torch" in sys.modules and self in sys.meta_path:
            # A new list, because another thread may be in the middle of walking the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            _activate()


class _WatchedLoader:
    """Stands in for a module's loader until the module runs. Merely finding torch triggers nothing."""

    def __init__(self, loader: Any, watcher: _ImportWatcher) -> None:
        self._loader = loader
        self._watcher = watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._watcher.importing.add(name)
        try:
            self._loader.exec_module(module)
        finally:
            self._watcher.importing.discard(name)
        self._watcher.imported()


def _activate() -> None:
    """The program never asked for eagerlayout, so it must not see an exception, even under `-W error`."""
    try:
        import eagerlayout
        from eagerlayout.config import settings

        if settings.flag("EAGERLAYOUT"):
            eagerlayout.set_enabled(True)
            if threading.current_thread() is not threading.main_thread():
                _enter_on_main_thread()
    except Exception as error:
        with contextlib.suppress(Exception):
            sys.stderr.write(
                f"eagerlayout could not start, so the program runs as stock PyTorch ({error!r}). "
                "`python -m eagerlayout doctor` may say why.\n"
            )


def _enter_on_main_thread() -> None:
    """Only a thread itself can enter a dispatch mode. The main one does so before its next bytecode."""
    import ctypes

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
    def enter(_: int | None) -> int:
        _eagerlayout_threads.catch_up()
        return 0

    global _pending_call
    _pending_call = enter
    ctypes.pythonapi.Py_AddPendingCall(enter, None)
