"""Divides the host time of a warm eagerlayout step among its parts, from native stacks that py-spy samples.

Only the calling thread counts; the backward pass runs there too, unless it has hooks or custom functions.
This needs the right to trace a process, and builds the extension with line tables. The figures are meant
for a GPU: most of torch's CPU kernels have no symbol, and count as the dispatcher.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.harness import cli
from bench.harness.output import Results, number, table
from bench.harness.pool import Pool
from bench.harness.timing import synchronize
from bench.harness.trial import Record
from bench.harness.variants import EagerLayout
from bench.models.step import default_dtype
from bench.models.suites import MODES, choose_models
from bench.models.trial import Case, CaseTrial
from eagerlayout.native import sources

RATE_HZ = 200


def _files(*patterns: str) -> str:
    """Matches a frame in any of these files of csrc/. A frame does not name the folder."""
    names = [path.stem for pattern in patterns for path in sources.folder().glob(f"{pattern}.cpp")]
    return rf"\(({'|'.join(names)})\.cpp:"


# A sample belongs to its innermost frame that matches, so libc and the driver count for their callers.
# A frame reads `function (file:line)` or `function (library)`. Of C++ files, only ours have line tables.
PARTS = {
    "Torch's allocator": r"CUDACachingAllocator|c10::(alloc|free)_cpu",
    "Libraries and ATen's kernels": r"\(lib(cudnn|cublas|torch_cuda)|^(at::native|at::TensorIterator|dnnl)",
    "Ours: launching": _files("device/*", "eval/kernel_launch", "eval/library_call", "ops/queued_op"),
    "Ours: intercepting and falling back": _files(
        "dispatch/*", "ops/call", "ops/views", "ops/fallback", "ops/conv/strategy"
    ),
    "Ours: recording": _files("ops/lowering_*", "ir/node"),
    "Ours: finding the fusion plan": _files("fusion/*"),
    "Ours: folding, binding and freeing": r"\.cpp:\d+\)",
    "Autograd and the dispatcher": r"\(libtorch_cpu",
    "Python and torch's bindings": r"\.py:\d+\)|\(libtorch_python",
}
UNKNOWN = "Unknown"
WAITING_FOR_GPU = "synchronize (torch/cuda/"


def count_parts(folded_stacks: Iterable[str]) -> Counter[str]:
    """Takes lines of the form `thread;outermost;...;innermost count`."""
    counts: Counter[str] = Counter()
    for line in folded_stacks:
        stack, _, count = line.rpartition(" ")
        thread, *frames = stack.split(";")
        if thread.endswith("MainThread") and WAITING_FOR_GPU not in stack:
            counts[_part_of(frames)] += int(count)
    return counts


def _part_of(frames: Sequence[str]) -> str:
    for frame in reversed(frames):
        if frame.endswith("(?)"):  # Generated code, from which py-spy cannot find the native callers.
            break
        for part, pattern in PARTS.items():
            if re.search(pattern, frame):
                return part
    return UNKNOWN


@dataclass
class HostTimeTrial(CaseTrial):
    small: bool
    seconds: int
    folder: Path

    def prepare(self) -> Record:
        self._step = self.case.warm_step(EagerLayout(), self.device, self.small)
        return {}

    def measure(self) -> Record:
        self._step()  # Refills the allocator's cache.
        stacks = self.folder / f"{self.case.model}-{self.case.mode}.txt"
        command = ["py-spy", "record", "--native", "--idle", "--threads", f"--pid={os.getpid()}"]
        command += [f"--rate={RATE_HZ}", f"--duration={self.seconds}", "--format=raw", f"--output={stacks}"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as sampler:
            while sampler.poll() is None:
                self._step()
                synchronize(self.device)  # Or a launch could wait for room in the GPU's queue.
        if sampler.returncode:
            raise subprocess.CalledProcessError(sampler.returncode, command)
        return {"samples": count_parts(stacks.read_text().splitlines())}


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("bench.host_time", __doc__)
    cli.add_names(parser, "--models", None, ["resnet50", "vit_b_16", "gpt2"], "as for `python -m bench`")
    cli.add_names(parser, "--modes", MODES, MODES)
    parser.add_argument("--seconds", type=cli.positive_int, default=10, help="for each case (default: 10)")
    parser.add_argument("--stacks", type=Path, metavar="FOLDER", help="keep the stacks, for a flame graph")
    args = cli.parse(parser, argv)
    if not shutil.which("py-spy"):
        parser.error('py-spy is not on the PATH: pip install ".[bench]"')

    cases = [
        Case(name, mode, default_dtype(args.device), model.batch_size(args.small))
        for mode in args.modes
        for name, model in choose_models(parser, args.models, ()).items()
        if mode in model.modes
    ]
    os.environ.setdefault("EAGERLAYOUT_CXXFLAGS", "-g1")
    results = Results(args)
    with tempfile.TemporaryDirectory() as scratch, Pool(args.device, args.workers) as pool:
        folder = args.stacks or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        trials = [HostTimeTrial(args.device, case, args.small, args.seconds, folder) for case in cases]
        results.extend(pool.run(trials, args.seconds + cli.timeout_s(args)))
    return results.finish([_table([record for record in results.records if record.get("samples")])])


def _table(records: Sequence[Record]) -> str:
    columns = [record["samples"] for record in records]
    rows = [
        [part, *(number(100 * samples[part] / samples.total(), ".0f") for samples in columns)]
        for part in (*PARTS, UNKNOWN)
    ]
    return table(
        "Percentages of a warm step's host time.",
        ["", *(f"{record['model']} {record['mode']}" for record in records)],
        [*rows, ["Samples", *(str(samples.total()) for samples in columns)]],
    )


if __name__ == "__main__":
    sys.exit(main())
