"""Compiles csrc/ into a cached shared library.

    <cache>/native/<key>.so     finished libraries, valid wherever torch and Python are the same
    <cache>/objects/<key>.o     one for each source file
    <cache>/objects/<key>.pch/  torch's headers, precompiled

Everything is written aside and renamed into place, so a killed build leaves nothing half done.
"""

from __future__ import annotations

import contextlib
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

PRECOMPILED_HEADER = "torch_headers.h"

KEPT_LIBRARIES = 16
KEPT_HEADERS = 3  # Hundreds of megabytes each: enough for two torch versions and a debug build.
KEPT_OBJECTS = 256
KEPT_OBJECT_BYTES = 1 << 30
KEPT_LOGS = 8
# Far longer than any build. A younger scratch folder may be in use on a file system with no locks.
ABANDONED_AFTER_SECONDS = 3600

_CACHE_REMEDY = "Set EAGERLAYOUT_CACHE_DIR to a writable folder with 1 GB free."


def find(source_folder: Path | None = None) -> Path | None:
    """The cached library for this torch, Python and source, if there is an intact one."""
    return _find(_library_name(_read(source_folder or sources.folder())))


def build(source_folder: Path | None = None, *, verbose: bool = False) -> Path:
    """The library for this torch, Python and source, compiled unless it is cached.

    `verbose` echoes each step and the compiler's warnings to stderr. Raises BuildError.
    """
    source_folder = source_folder or sources.folder()
    files = _read(source_folder)
    name = _library_name(files)
    if library := _find(name):
        return library

    compiler = Compiler.find()
    libraries, objects = cache.directory("native"), cache.directory("objects")
    if libraries is None or objects is None:
        raise BuildError("there is nowhere to build its C++ extension", _CACHE_REMEDY)
    library = libraries / name
    _say(f"eagerlayout: building the C++ extension for torch {torch.__version__} (once; up to 3 minutes)")
    try:
        with _exclusive(objects / "lock"):
            if not artifacts.is_intact(library):  # Another rank may have built it while this one waited.
                try:
                    _compile(compiler, files, objects, library, verbose)
                finally:
                    # An installed package's sources never change, so its intermediates would be dead weight.
                    _prune(libraries, objects, keep_header=source_folder != sources.PACKAGED)
    except OSError as error:
        raise BuildError(f"building its C++ extension failed ({error})", _CACHE_REMEDY) from error
    return library


def _read(source_folder: Path) -> Files:
    try:
        files = sources.read(source_folder)
    except OSError as error:
        raise BuildError(f"its C++ sources are unreadable ({error})", "Reinstall eagerlayout.") from error
    if PRECOMPILED_HEADER not in files:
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


def _compile(compiler: Compiler, files: Files, objects: Path, library: Path, verbose: bool) -> None:
    with tempfile.TemporaryDirectory(
        suffix=".tmp", prefix=".", dir=objects, ignore_cleanup_errors=True
    ) as scratch:
        job = _Job(compiler, files, objects, Path(scratch), objects / f"{library.stem}.log", verbose)
        job.link(job.compile_sources(), library)


class _Job:
    """One build. It compiles a copy of the sources in `scratch`, so messages name files as csrc/<file>."""

    def __init__(
        self, compiler: Compiler, files: Files, objects: Path, scratch: Path, log: Path, verbose: bool
    ) -> None:
        self.compiler = compiler
        self.files = files
        self.objects = objects
        self.scratch = scratch
        self.log = log
        self.verbose = verbose
        self.command = compiler.compile_command()
        log.write_text(f"{compiler.version}\n")

    def compile_sources(self) -> list[Path]:
        """An object for each source file. Only those that are not cached are compiled."""
        wanted = {name: self._cached(name, ".o") for name in self.files if name.endswith(".cpp")}
        missing = [name for name, path in wanted.items() if not artifacts.is_intact(path)]
        if missing:
            prefix = self._precompile_header()
            self._copy_sources(prefix.parent)
            missing.sort(key=lambda name: -len(self.files[name]))  # The slowest must not start last.
            command = [*self.command, "-Winvalid-pch", "-include", str(prefix), "-c"]
            commands = {name: [*command, f"csrc/{name}", "-o", wanted[name].name] for name in missing}
            for name in self._run(commands):
                artifacts.store(self.scratch / wanted[name].name, wanted[name])
        for path in wanted.values():
            artifacts.mark_used(path)
        return list(wanted.values())

    def link(self, objects: list[Path], library: Path) -> None:
        built = self.scratch / library.name
        for _ in self._run({"link": self.compiler.link_command(objects, built)}):
            artifacts.store(built, library)

    def _cached(self, name: str, suffix: str) -> Path:
        context = [name, self.compiler.version, *self.command, *toolchain.target()]
        inputs = sources.with_includes(name, self.files) | sources.with_includes(
            PRECOMPILED_HEADER, self.files
        )
        return self.objects / f"{artifacts.key(context, inputs)}{suffix}"

    def _precompile_header(self) -> Path:
        """A header for `-include`, with its precompiled form beside it, where GCC and Clang both look."""
        folder = self._cached(PRECOMPILED_HEADER, ".pch")
        prefix, compiled = folder / "prefix.h", folder / "prefix.h.gch"
        headers = sources.with_includes(PRECOMPILED_HEADER, self.files)
        inputs = {folder / "csrc" / name: content for name, content in headers.items()}
        inputs[prefix] = f'#include "csrc/{PRECOMPILED_HEADER}"\n'.encode()
        # Too large to checksum on each build, so its size stands in.
        size = folder / "size"
        try:
            usable = size.read_text() == str(compiled.stat().st_size) and all(
                path.read_bytes() == content for path, content in inputs.items()
            )
        except (OSError, ValueError):
            usable = False
        if not usable:
            for path, content in inputs.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                cache.write_atomically(path, content)
            command = [*self.command, "-x", "c++-header", str(prefix), "-o", compiled.name]
            for _ in self._run({PRECOMPILED_HEADER: command}):
                (self.scratch / compiled.name).replace(compiled)
                cache.write_atomically(size, str(compiled.stat().st_size).encode())
        artifacts.mark_used(folder)
        return prefix

    def _copy_sources(self, precompiled: Path) -> None:
        for name, content in self.files.items():
            path, original = self.scratch / "csrc" / name, precompiled / "csrc" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if original.exists():
                path.symlink_to(original)  # `#pragma once` must see the very file that was precompiled.
            else:
                path.write_bytes(content)

    def _run(self, commands: dict[str, list[str]]) -> Iterator[str]:
        """Yield the name of each command that succeeds; then raise BuildError if any failed."""
        failures = {}
        for name, succeeded, output in toolchain.run(commands, self.scratch):
            with self.log.open("a", encoding="utf-8") as log:
                log.write(f"$ {' '.join(commands[name])}\n{output}")
            if not succeeded:
                failures[name] = output
                continue
            if self.verbose:
                _say(f"  {name}\n{output}".rstrip())
            yield name
        if failures:
            raise BuildError(
                f"its C++ extension does not build with {self.compiler.version}",
                f"The compiler's log is {self.log}. {toolchain.COMPILER_REMEDY}",
                "".join(output for _, output in sorted(failures.items())),
            )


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


def _prune(libraries: Path, objects: Path, keep_header: bool) -> None:
    artifacts.prune(artifacts.entries(libraries, ".so"), count=KEPT_LIBRARIES)
    artifacts.prune(artifacts.entries(objects, ".pch"), count=KEPT_HEADERS if keep_header else 0)
    artifacts.prune(artifacts.entries(objects, ".o"), count=KEPT_OBJECTS, size=KEPT_OBJECT_BYTES)
    artifacts.prune(artifacts.entries(objects, ".log"), count=KEPT_LOGS)
    for path in (*libraries.glob(".*.tmp"), *objects.glob(".*.tmp")):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > ABANDONED_AFTER_SECONDS:
                artifacts.remove(path)


def _say(message: str) -> None:
    # A closed stderr is no reason to fail a build, and with none at all `print` would write to stdout.
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):
            print(message, file=sys.stderr, flush=True)
