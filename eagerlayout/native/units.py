"""Divides the sources into translation units, and compiles and links those on all the machine's cores.

Torch's headers take longer than any of our files, and each unit parses them again, so units are few. Code is
generated at link time, in parallel. The hot path crosses a dozen files, and is thereby inlined however the
files were divided.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable
from pathlib import Path

import joblib

from eagerlayout.config import memory
from eagerlayout.native import toolchain
from eagerlayout.native.progress import Progress
from eagerlayout.native.sources import Files
from eagerlayout.native.toolchain import Compiler

LIBRARY = "library.so"

# With GCC 12, torch's headers take 12 s and 1 GB in each unit, and all our files 25 s and another 1.2 GB.
MAX_UNITS = 8
BYTES_PER_UNIT = 2 * 10**9
# Two cores may be the threads of one, on which parsing the headers twice gains nothing.
CORES_PER_UNIT = 2
BYTES_PER_LINK_JOB = 250 * 10**6

_ERROR_IN_SOURCES = re.compile(r"^csrc/\S+ (fatal )?error:", re.M)


def divide(files: Files, count: int) -> list[str]:
    """The text of up to `count` units of about equal size. A folder's files share headers, and so units."""
    sizes = {name: len(content) + 1 for name, content in files.items() if name.endswith(".cpp")}
    units, total, position = [""] * count, sum(sizes.values()), 0
    for name, size in sizes.items():
        units[position * count // total] += f'#include "csrc/{name}"\n'
        position += size
    return [unit for unit in units if unit]


def compile_library(compiler: Compiler, files: Files, folder: Path, progress: Progress) -> tuple[bool, str]:
    """Makes `LIBRARY` in `folder`, which has csrc/ in it. Returns whether it did, and a transcript."""
    transcript = []

    def run(commands: list[list[str]], stage: Callable[[int], str]) -> bool:
        results = toolchain.run_together(commands, folder, lambda done: progress.show(stage(done)))
        for command, (_, output) in zip(commands, results, strict=True):
            transcript.append(f"$ {shlex.join(command)}\n{output}")
        return all(succeeded for succeeded, _ in results)

    def write(count: int) -> list[str]:
        texts = {f"unit{index}.cpp": text for index, text in enumerate(divide(files, count))}
        for name, text in texts.items():
            (folder / name).write_text(text)
        return list(texts)

    # The node's other ranks are waiting for this build, so their cores are free.
    cores, room = int(joblib.cpu_count()), memory.available_bytes()
    units = write(max(1, min(MAX_UNITS, cores // CORES_PER_UNIT, room // BYTES_PER_UNIT)))
    lto = f"-flto={max(1, min(cores, room // BYTES_PER_LINK_JOB))}"
    objects = [unit.removesuffix(".cpp") + ".o" for unit in units]
    succeeded = run(
        [[*compiler.compile_command(), lto, "-c", unit] for unit in units],
        lambda done: f"step 1 of 2, compiling: {done} of {len(units)} parts done",
    ) and run([compiler.link_command([lto, *objects], LIBRARY)], lambda _: "step 2 of 2, optimising")

    # Clang does not take that flag, a linker may lack the plugin for it, and memory may have run out.
    if not succeeded and not _ERROR_IN_SOURCES.search("".join(transcript)):
        succeeded = run([compiler.link_command(write(1), LIBRARY)], lambda _: "compiling on one core")
    return succeeded, "".join(transcript)
