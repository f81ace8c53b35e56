"""The installed Triton, as seen from a process that does not import it."""

from __future__ import annotations

import hashlib
import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path

from eagerlayout.compile import worker
from eagerlayout.compile.worker_process import WorkerProcess

# Settings for debugging or tuning the user's own kernels, which must not change ours.
_IGNORED_PREFIXES = (
    "TRITON_",
    "MLIR_",
    "LLVM_",
    "NVPTX_",
    "PTXAS_",
    "DISABLE_LLVM_",
    "DISABLE_PTXAS_",
    "USE_IR_LOC",
)
# The exceptions: a GPU or driver that the bundled tools do not suit needs these.
_TOOL_VARIABLES = ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH", "TRITON_LIBDEVICE_PATH")


@dataclass(frozen=True)
class Toolchain:
    # The environment in which workers run.
    environment: dict[str, str]
    # A hash of all that decides a cubin, other than the kernel's source and the target.
    fingerprint: str

    def hire(self) -> WorkerProcess:
        return WorkerProcess(self.environment)


def triton_folder() -> Path | None:
    try:
        spec = importlib.util.find_spec("triton")
    except (ImportError, ValueError):
        return None
    # A stray folder called "triton" is a namespace package, which has no origin.
    return Path(spec.origin).parent if spec and spec.origin else None


def current() -> Toolchain:
    tools = {name: os.environ[name] for name in _TOOL_VARIABLES if name in os.environ}
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(_IGNORED_PREFIXES)
    }
    environment.update(tools, EAGERLAYOUT="0", TRITON_BACKENDS_IN_TREE="1")

    # The worker's text holds the compiler options.
    parts: list[object] = [tools, Path(worker.__file__).read_bytes(), worker.RT_PATH.read_bytes()]
    if folder := triton_folder():
        # `__init__.py` holds the version, which nightly builds share; their libraries differ in size.
        parts.append((folder / "__init__.py").read_bytes())
        parts.extend(library.stat().st_size for library in sorted(folder.glob("_C/libtriton.*")))
    return Toolchain(environment, hashlib.sha256(repr(parts).encode()).hexdigest())
