"""Compiles csrc/ into a cached shared library.

    <cache>/native/<key>-<content>.so    finished libraries; the key covers torch, Python and the sources
    <cache>/builds/<key>.log             the compiler's command and output
    <cache>/builds/<hash>.rejected       says that a library did not load where it had just been built

Machines that share a cache may differ in their C and C++ libraries. Only the loader knows what suits one, so
it is offered each library under the key, and one more is built if it takes none.

A platform wheel carries a library of the same kind, in `PREBUILT`, which is offered first.

Everything is written aside and renamed into place, so a killed build leaves nothing half done.
"""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import torch

from eagerlayout.config import cache
from eagerlayout.native import artifacts, progress, sources, toolchain, units
from eagerlayout.native.sources import Files
from eagerlayout.native.toolchain import BuildError, Compiler

__all__ = ["BuildError", "build", "find"]

MAIN_SOURCE = "module.cpp"
PREBUILT = Path(__file__).parent / "prebuilt"

KEPT_LIBRARIES = 16
KEPT_LOGS = 8
# Far longer than any build. A younger scratch folder may be in use on a file system with no locks.
ABANDONED_AFTER_SECONDS = 3600

_CACHE_REMEDY = "Set EAGERLAYOUT_CACHE_DIR to a writable folder with 100 MB free."
_LOADER_REMEDY = (
    "If the cache is on a noexec mount, set EAGERLAYOUT_CACHE_DIR to another folder. If the compiler is "
    "newer than the C++ library that Python loads, name an older one in CXX. "
    "`python -m eagerlayout cache clear` has it built afresh."
)

# Takes a library's open file, and raises ImportError if it does not suit this machine.
Loader = Callable[[BinaryIO], object]


def find(source_folder: Path | None = None) -> Path | None:
    """A prebuilt or cached library for this torch, Python and source, if there is an intact one."""
    return _find(_key(_read(source_folder or sources.folder())), None, {})


def build(source_folder: Path | None = None, *, load: Loader | None = None, verbose: bool = False) -> Path:
    """A library for this torch, Python and source that `load` has accepted, compiled unless one is cached.

    `verbose` echoes the compiler's command and warnings to stderr. Raises BuildError.
    """
    files = _read(source_folder or sources.folder())
    key = _key(files)
    rejected: dict[Path, ImportError] = {}
    if library := _find(key, load, rejected):
        return library

    try:
        compiler = Compiler.find()
    except BuildError as error:
        if not rejected:
            raise
        raise BuildError(f"{_load_problem(rejected)}, and {error.problem}", error.remedy) from error
    libraries, builds = cache.directory("native"), cache.directory("builds")
    if libraries is None or builds is None:
        raise BuildError("there is nowhere to build its C++ extension", _CACHE_REMEDY)

    def rejection(library: Path) -> Path:
        return builds / f"{artifacts.key([library.name, *compiler.identity()], {})}.rejected"

    def check_worth_building() -> None:
        """This compiler would only make the same library again, and take minutes of every start."""
        if any(rejection(library).exists() for library in rejected):
            raise BuildError(_load_problem(rejected), _LOADER_REMEDY)

    try:
        check_worth_building()
        progress.say(f"eagerlayout: building the C++ extension for torch {torch.__version__}, once")
        with _exclusive(builds / "lock"):
            # Another rank may have built it while this one waited.
            if library := _find(key, load, rejected):
                return library
            check_worth_building()
            try:
                library = artifacts.store(_compile(compiler, files, builds, key, verbose), libraries, key)
            finally:
                _prune(libraries, builds)
            if _offer(library, load, rejected):
                return library
            if library not in rejected:
                raise BuildError(f"{library} is damaged, or open to other users", _CACHE_REMEDY)
            rejection(library).touch()
            raise BuildError(_load_problem({library: rejected[library]}), _LOADER_REMEDY)
    except OSError as error:
        raise BuildError(f"building its C++ extension failed ({error})", _CACHE_REMEDY) from error


def _read(source_folder: Path) -> Files:
    try:
        files = sources.read(source_folder)
    except OSError as error:
        raise BuildError(f"its C++ sources are unreadable ({error})", "Reinstall eagerlayout.") from error
    if MAIN_SOURCE not in files:
        raise BuildError(f"its C++ sources are missing from {source_folder}", "Reinstall eagerlayout.")
    return files


def _key(files: Files) -> str:
    return artifacts.key(toolchain.target(), files)


def _find(key: str, load: Loader | None, rejected: dict[Path, ImportError]) -> Path | None:
    folders = (PREBUILT, *cache.existing("native"))
    found = (library for folder in folders for library in artifacts.libraries(folder, key))
    return next((library for library in found if _offer(library, load, rejected)), None)


def _offer(library: Path, load: Loader | None, rejected: dict[Path, ImportError]) -> bool:
    """Whether `library` is intact and `load` accepts it. If `load` does not, `rejected` gets its reason."""
    is_cached = library.parent != PREBUILT
    file = artifacts.open_intact(library, check_owner=is_cached)
    if file is None:
        return False
    with file:
        try:
            if load:
                load(file)
        except ImportError as error:
            rejected[library] = error
            return False
    if is_cached:
        artifacts.mark_used(library)
    return True


def _load_problem(rejected: dict[Path, ImportError]) -> str:
    return f"its C++ extension does not load ({'; '.join(map(str, rejected.values()))})"


def _compile(compiler: Compiler, files: Files, builds: Path, key: str, verbose: bool) -> bytes:
    """Compiles a copy of the sources, so that messages name them as csrc/<file>."""
    log = builds / f"{key}.log"
    with tempfile.TemporaryDirectory(
        suffix=".tmp", prefix=".", dir=builds, ignore_cleanup_errors=True
    ) as folder:
        scratch = Path(folder)
        for name, content in files.items():
            (scratch / "csrc" / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / "csrc" / name).write_bytes(content)
        with progress.Progress() as shown:
            succeeded, transcript = units.compile_library(compiler, files, scratch, shown)
            log.write_text(f"{compiler.version}\n{transcript}", encoding="utf-8")
            if not succeeded:
                raise BuildError(
                    f"its C++ extension does not build with {compiler.version}",
                    f"The compiler's log is {log}. {toolchain.COMPILER_REMEDY}",
                    transcript,
                )
        if verbose:
            progress.say(f"{compiler.version}\n{transcript}".rstrip())
        return (scratch / units.LIBRARY).read_bytes()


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
    artifacts.prune(artifacts.libraries(libraries), KEPT_LIBRARIES)
    artifacts.prune(builds.glob(f"{artifacts.ANY_KEY}.rejected"), KEPT_LIBRARIES)
    artifacts.prune(builds.glob(f"{artifacts.ANY_KEY}.log"), KEPT_LOGS)
    for path in (*libraries.glob(".*.tmp"), *builds.glob(".*.tmp")):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > ABANDONED_AFTER_SECONDS:
                artifacts.remove(path)
