"""Compiles csrc/ into a cached shared library.

    <cache>/native/<key>.so     finished libraries, valid wherever torch and Python are the same
    <cache>/builds/<key>.log    the compiler's command and output

All the sources are compiled as one unit. Torch's headers take longer than any of them, and are then read
once; and the hot path, which crosses a dozen files, is inlined.

Everything is written aside and renamed into place, so a killed build leaves nothing half done.
"""

from __future__ import annotations

import contextlib
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from eagerlayout import cache
from eagerlayout.native import artifacts, sources, toolchain
from eagerlayout.native.sources import Files
from eagerlayout.native.toolchain import BuildError, Compiler

__all__ = ["BuildError", "build", "find"]

MAIN_SOURCE = "module.cpp"

KEPT_LIBRARIES = 16
KEPT_LOGS = 8
# Far longer than any build. A younger scratch folder may be in use on a file system with no locks.
ABANDONED_AFTER_SECONDS = 3600

_CACHE_REMEDY = "Set EAGERLAYOUT_CACHE_DIR to a writable folder with 100 MB free."


def find(source_folder: Path | None = None) -> Path | None:
    """The cached library for this torch, Python and source, if there is an intact one."""
    return _find(_library_name(_read(source_folder or sources.folder())))


def build(source_folder: Path | None = None, *, verbose: bool = False) -> Path:
    """The library for this torch, Python and source, compiled unless it is cached.

    `verbose` echoes the compiler's command and warnings to stderr. Raises BuildError.
    """
    files = _read(source_folder or sources.folder())
    name = _library_name(files)
    if library := _find(name):
        return library

    compiler = Compiler.find()
    libraries, builds = cache.directory("native"), cache.directory("builds")
    if libraries is None or builds is None:
        raise BuildError("there is nowhere to build its C++ extension", _CACHE_REMEDY)
    library = libraries / name
    _say(f"eagerlayout: building the C++ extension for torch {torch.__version__} (once; up to 3 minutes)")
    try:
        with _exclusive(builds / "lock"):
            if not artifacts.is_intact(library):  # Another rank may have built it while this one waited.
                try:
                    _compile(compiler, files, builds, library, verbose)
                finally:
                    _prune(libraries, builds)
    except OSError as error:
        raise BuildError(f"building its C++ extension failed ({error})", _CACHE_REMEDY) from error
    return library


def _read(source_folder: Path) -> Files:
    try:
        files = sources.read(source_folder)
    except OSError as error:
        raise BuildError(f"its C++ sources are unreadable ({error})", "Reinstall eagerlayout.") from error
    if MAIN_SOURCE not in files:
        raise BuildError(f"its C++ sources are missing from {source_folder}", "Reinstall eagerlayout.")
    return files


def _library_name(files: Files) -> str:
    return f"{artifacts.key(toolchain.target(), files)}.so"


def _find(name: str) -> Path | None:
    for folder in cache.existing("native"):
        if artifacts.is_intact(folder / name):
            artifacts.mark_used(folder / name)
            return folder / name
    return None


def _compile(compiler: Compiler, files: Files, builds: Path, library: Path, verbose: bool) -> None:
    """Compiles a copy of the sources, so that messages name them as csrc/<file>."""
    log = builds / f"{library.stem}.log"
    with tempfile.TemporaryDirectory(
        suffix=".tmp", prefix=".", dir=builds, ignore_cleanup_errors=True
    ) as folder:
        scratch = Path(folder)
        for name, content in files.items():
            (scratch / "csrc" / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / "csrc" / name).write_bytes(content)
        includes = (f'#include "csrc/{name}"\n' for name in files if name.endswith(".cpp"))
        (scratch / "unit.cpp").write_text("".join(includes))
        command = compiler.build_command("unit.cpp", library.name)
        succeeded, output = toolchain.run(command, scratch)
        transcript = f"{compiler.version}\n$ {shlex.join(command)}\n{output}"
        log.write_text(transcript, encoding="utf-8")
        if not succeeded:
            raise BuildError(
                f"its C++ extension does not build with {compiler.version}",
                f"The compiler's log is {log}. {toolchain.COMPILER_REMEDY}",
                output,
            )
        if verbose:
            _say(transcript.rstrip())
        artifacts.store(scratch / library.name, library)


@contextlib.contextmanager
def _exclusive(path: Path) -> Iterator[None]:
    """Keep other builds out. The kernel releases the lock when its holder dies, however that happens."""
    import fcntl  # Not on Windows, which must get as far as its warning.

    with path.open("ab") as file:
        # Some network file systems have no locks. Builds there repeat each other's work but stay correct.
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough once a forked child shares the file.


def _prune(libraries: Path, builds: Path) -> None:
    artifacts.prune(artifacts.entries(libraries, ".so"), KEPT_LIBRARIES)
    artifacts.prune(artifacts.entries(builds, ".log"), KEPT_LOGS)
    for path in (*libraries.glob(".*.tmp"), *builds.glob(".*.tmp")):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > ABANDONED_AFTER_SECONDS:
                artifacts.remove(path)


def _say(message: str) -> None:
    # A closed stderr is no reason to fail a build, and with none at all `print` would write to stdout.
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):
            print(message, file=sys.stderr, flush=True)
