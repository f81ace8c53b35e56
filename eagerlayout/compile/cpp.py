"""Compiles C++ kernels with the compiler that builds the extension, and hands them to the dynamic linker."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import platform
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from ..codegen.cpp.expressions import LIBRARY_CALL
from ..codegen.source import Binary, KernelSource
from ..config import cache
from ..native import toolchain
from .worker import NICENESS
from .worker_process import CompileError, WorkerLost, pipes_lock

HEADERS = Path(__file__).parents[1] / "codegen" / "cpp" / "rt"

_FLAGS = (
    *("-O2", "-std=c++20", "-fPIC", "-fsigned-char", "-fno-math-errno", "-pipe", "-w"),
    # Eager rounds between ops, and its integers wrap around.
    *("-ffp-contract=off", "-fwrapv"),
    # The loops are vectorised already.
    "-fno-tree-vectorize",
    # Each loaded kernel then takes two memory mappings, of the 65,530 that Linux allows a process.
    *("-shared", "-nostdlib", "-Wl,-z,noseparate-code,-z,norelro"),
)
# By the instruction set that ATen has chosen, whose kernels ours must match. Any other gets the default.
_INSTRUCTION_SETS = {
    "AVX2": ("-mavx2", "-mfma", "-mbmi2"),
    "AVX512": ("-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mfma", "-mbmi2"),
}
# Linking with these takes as long as compiling, so only a kernel that calls them does.
_LIBRARIES = ("-ltorch_cpu", "-lm")


@dataclass(frozen=True)
class Toolchain:
    command: tuple[str, ...]
    fingerprint: str

    def hire(self) -> Worker:
        return Worker(self.command)


@functools.cache
def find() -> Toolchain | None:
    """None if there is no compiler."""
    try:
        compiler = toolchain.Compiler.find()
    except toolchain.BuildError:
        return None
    flags = (*_FLAGS, *_INSTRUCTION_SETS.get(torch.backends.cpu.get_cpu_capability(), ()))
    headers = [path.read_bytes() for path in sorted(HEADERS.glob("*.h"))]
    parts = (compiler.identity(), platform.machine(), str(torch.__version__), flags, headers)
    return Toolchain((*compiler.command, *flags), hashlib.sha256(repr(parts).encode()).hexdigest())


class Worker:
    """A `pool.Worker` that runs the compiler once for each kernel."""

    def __init__(self, command: tuple[str, ...]) -> None:
        self._command = command
        self._process: subprocess.Popen[bytes] | None = None

    def compile(self, source: KernelSource, capability: int) -> Binary:
        # Not a TemporaryDirectory: if the program forks meanwhile, the child's exit would remove that.
        folder = Path(tempfile.mkdtemp(prefix="eagerlayout-kernel-"))
        try:
            (folder / "kernel.cpp").write_text(source.text)
            status = self._start(folder, _LIBRARIES * (LIBRARY_CALL in source.text)).wait()
            if status < 0:
                raise WorkerLost(f"the compiler of {source.name} ended with status {status}")
            if status > 0:
                log = (folder / "log").read_text(errors="replace")
                raise CompileError(f"could not compile {source.name}: {log}")
            return Binary(source.name, (folder / "kernel.so").read_bytes())
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _start(self, folder: Path, libraries: tuple[str, ...]) -> subprocess.Popen[bytes]:
        paths = ("-iquote", str(HEADERS), f"-L{toolchain.torch_folder() / 'lib'}")
        # This thread does nothing else. The compiler inherits its mask, and so survives a Ctrl-C.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        # Popen waits for a pipe to close, which a child that is forked meanwhile would hold open.
        with pipes_lock, open(folder / "log", "wb") as log:
            self._process = subprocess.Popen(
                [
                    "nice",
                    "-n",
                    str(NICENESS),
                    *self._command,
                    *paths,
                    "kernel.cpp",
                    "-o",
                    "kernel.so",
                    *libraries,
                ],
                cwd=folder,
                env=toolchain.environment() | {"TMPDIR": str(folder)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            return self._process

    def is_alive(self) -> bool:
        return True

    def kill(self) -> None:
        if (process := self._process) is not None:
            process.kill()

    terminate = close = kill


@contextlib.contextmanager
def as_file(binary: Binary) -> Iterator[str]:
    """A new path, since `dlopen` knows libraries by name. It is not in /tmp, which may be noexec."""
    prefix = f"{binary.name[:100]}-{hashlib.sha256(binary.code).hexdigest()[:16]}-"
    with tempfile.NamedTemporaryFile(
        buffering=0, prefix=prefix, suffix=".so", dir=cache.directory("kernels")
    ) as file:
        file.write(binary.code)
        yield file.name
