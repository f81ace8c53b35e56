"""The C++ compiler, and the flags that match the running torch and Python."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.machinery
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

_COMPILERS = ("c++", "g++", "clang++")
_LIBRARIES = ("-lc10", "-ltorch_cpu", "-ltorch_python", "-ldl")
_TICK_SECONDS = 0.25

COMPILER_REMEDY = "Install a C++20 compiler (for example `apt install g++`), or name one in CXX."


class BuildError(RuntimeError):
    """The extension is unavailable. The message ends with the compiler's output, if there is any."""

    def __init__(self, problem: str, remedy: str, output: str = "") -> None:
        super().__init__(problem, remedy, output)
        self.problem = problem
        self.remedy = remedy
        self.output = output

    def __str__(self) -> str:
        return f"{self.problem}. {self.remedy}\n{self.output}".rstrip()


def target() -> list[str]:
    """What a library is built for. It has no path, compiler or C library, so libraries can move."""
    return [
        str(torch.__version__),
        str(torch.version.git_version),
        str(torch.version.cuda),
        importlib.machinery.EXTENSION_SUFFIXES[0],
        *_compile_flags(),
        *_link_flags(),
    ]


@dataclasses.dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str

    @classmethod
    def find(cls) -> Compiler:
        """The compiler in $CXX, or else the first on the PATH. Raises BuildError if none can build here."""
        if sys.platform != "linux":
            raise BuildError(f"its C++ extension does not support {sys.platform}", "Run it on Linux.")
        command = _split("CXX") or [name for name in _COMPILERS if shutil.which(name)][:1]
        if not command:
            raise BuildError("no C++ compiler was found", COMPILER_REMEDY)
        # Builds run in another folder, where a relative path would mean something else.
        if program := shutil.which(command[0]):
            command[0] = os.path.abspath(program)
        try:
            banner = subprocess.check_output(
                [*command, "--version"],
                env=environment(),
                stdin=subprocess.DEVNULL,
                stderr=subprocess.STDOUT,
            )
        except (OSError, subprocess.CalledProcessError) as error:
            raise BuildError(
                f"the C++ compiler `{shlex.join(command)}` does not run", COMPILER_REMEDY
            ) from error
        if not (_python_include() / "Python.h").is_file():
            raise BuildError(
                f"Python.h is not in {_python_include()}",
                "Install Python's headers (for example `apt install python3-dev`).",
            )
        return cls(tuple(command), banner.decode(errors="replace").partition("\n")[0])

    def identity(self) -> list[str]:
        """What decides, besides `target()`, which system libraries its output needs."""
        return [*self.command, self.version, *platform.libc_ver()]

    def compile_command(self) -> list[str]:
        """All but the files and the linker's flags. It must run in a folder that has csrc/ in it."""
        include = torch_folder() / "include"
        headers = (
            f"-isystem{each}" for each in (include, include / "torch/csrc/api/include", _python_include())
        )
        return [*self.command, "-iquote", "csrc", *headers, *_compile_flags()]

    def build_command(self, source: str, library: str) -> list[str]:
        return self.link_command([source], library)

    def link_command(self, inputs: list[str], library: str) -> list[str]:
        # No rpath: `import torch` has already loaded these libraries, wherever it is installed.
        search = f"-L{torch_folder() / 'lib'}"
        return [*self.compile_command(), *inputs, "-o", library, search, *_link_flags()]


def run_together(
    commands: list[list[str]], folder: Path, tick: Callable[[int], None]
) -> list[tuple[bool, str]]:
    """Whether each command succeeded in `folder`, and its output. `tick` hears often how many have ended."""
    with contextlib.ExitStack() as cleanup:
        started = []
        for command in commands:
            output = cleanup.enter_context(tempfile.TemporaryFile(dir=folder))
            process = subprocess.Popen(
                command,
                cwd=folder,
                env=environment() | {"TMPDIR": str(folder)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
            cleanup.callback(process.wait)
            cleanup.callback(process.kill)
            started.append((process, output))
        while running := [process for process, _ in started if process.poll() is None]:
            tick(len(started) - len(running))
            with contextlib.suppress(subprocess.TimeoutExpired):
                running[0].wait(_TICK_SECONDS)
        for _, output in started:
            output.seek(0)
        return [
            (process.returncode == 0, output.read().decode(errors="replace")) for process, output in started
        ]


def _compile_flags() -> list[str]:
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    flags = [
        "-O2",
        "-std=c++20",
        "-fPIC",
        "-fno-plt",
        "-fvisibility=hidden",
        "-DNDEBUG",
        "-Wall",
        "-Wno-maybe-uninitialized",
        "-pipe",
        abi,
    ]
    return flags + _split("EAGERLAYOUT_CXXFLAGS")


def _link_flags() -> list[str]:
    # Whoever sets flags is debugging and wants symbols.
    return ["-shared", *_LIBRARIES, *([] if _split("EAGERLAYOUT_CXXFLAGS") else ["-s"])]


def _split(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise BuildError(f"{variable} cannot be parsed ({error})", "Quote it as a shell would.") from error


def environment() -> dict[str, str]:
    # A sanitizer preloaded for Python's sake would report the compiler's own leaks and fail it.
    return {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}


def torch_folder() -> Path:
    return Path(torch.__file__).parent


def _python_include() -> Path:
    return Path(sysconfig.get_config_var("INCLUDEPY") or sysconfig.get_path("include"))
