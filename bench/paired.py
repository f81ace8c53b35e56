"""Times models on a host whose speed drifts, by running the variants' steps in turn in one process.

Each figure is the median, over rounds, of the ratio between two steps of one round.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bench.harness import cli
from bench.harness.output import Results, number, table
from bench.harness.pool import Pool
from bench.harness.timing import latency_ms
from bench.harness.trial import Record
from bench.harness.variants import VARIANTS
from bench.models.step import default_dtype
from bench.models.suites import MODES, SUITES, choose_models
from bench.models.trial import Case, CaseTrial

DEFAULT_BATCH = 8


@contextlib.contextmanager
def busy_processes(count: int) -> Iterator[None]:
    """Processes that each want a whole core, as a data loader's workers do. They end if this one dies."""
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-S", "-c", spin]))
            stack.callback(process.kill)
        yield


@dataclass
class PairedTrial(CaseTrial):
    variants: list[str]  # Eager is the first.
    small: bool
    seconds: float
    busy: int

    def prepare(self) -> Record:
        self._steps = [self.case.warm_step(VARIANTS[v](), self.device, self.small) for v in self.variants]
        return {}

    def measure(self) -> Record:
        for step in self._steps:
            step()  # Refills the allocator's cache.
        rounds: list[list[tuple[float, float]]] = []
        with busy_processes(self.busy):
            deadline = time.monotonic() + self.seconds
            while not rounds or time.monotonic() < deadline:
                rounds.append([latency_ms(step, self.device) for step in self._steps])
        speedups, host_ratios = {}, {}
        for index, name in enumerate(self.variants[1:], 1):
            pairs = [(*each[0], *each[index]) for each in rounds]
            speedups[name] = statistics.median(eager / total for _, eager, _, total in pairs)
            host_ratios[name] = statistics.median(host / eager for eager, _, host, _ in pairs)
        eager_ms = statistics.median(total for (_, total), *_ in rounds)
        return {"rounds": len(rounds), "eager_ms": eager_ms, "speedups": speedups, "host_ratios": host_ratios}


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("bench.paired", __doc__)
    cli.add_names(parser, "--models", None, ["resnet50", "mobilenet_v2"], "as for `python -m bench`")
    cli.add_names(parser, "--suite", SUITES, None, "in place of --models, each at its own batch size")
    cli.add_names(parser, "--variants", VARIANTS, ["folded", "eagerlayout"])
    cli.add_names(parser, "--modes", MODES, ["infer"])
    parser.add_argument("--batch", type=cli.positive_int, help=f"(default: {DEFAULT_BATCH})")
    parser.add_argument("--seconds", type=cli.positive_float, default=20, help="for each case (default: 20)")
    parser.add_argument(
        "--busy", type=cli.positive_int, default=0, help="processes that compete for the cores"
    )
    args = cli.parse(parser, argv)

    variants, results = cli.eager_first(args.variants), Results(args)
    trials = [
        PairedTrial(
            args.device, case, list(filter(case.supports, variants)), args.small, args.seconds, args.busy
        )
        for case in _cases(parser, args)
    ]
    timeout_s = args.seconds + max(cli.timeout_s(args, variant) for variant in variants)
    with Pool(args.device, args.workers) as pool:
        results.extend(pool.run(trials, timeout_s))
    return results.finish([_table(results.records, variants[1:], default_dtype(args.device))])


def _cases(parser: argparse.ArgumentParser, args: argparse.Namespace) -> list[Case]:
    models = choose_models(parser, None if args.suite else args.models, args.suite)
    dtype = default_dtype(args.device)
    return [
        Case(name, mode, dtype, args.batch or (model.batch if args.suite else DEFAULT_BATCH))
        for mode in args.modes
        for name, model in models.items()
        if mode in model.modes
    ]


def _table(records: Sequence[Record], variants: Sequence[str], dtype: str) -> str:
    def cells(record: Record) -> list[str]:
        return [number(record[field].get(name)) for name in variants for field in ("speedups", "host_ratios")]

    return table(
        f"Speed-up over eager in {dtype}, and host time as a multiple of eager's.",
        ["", "rounds", "eager ms", *(column for name in variants for column in (name, "host"))],
        [
            [f"{r['model']} {r['mode']}", str(r["rounds"]), number(r["eager_ms"]), *cells(r)]
            for r in records
            if "rounds" in r
        ],
    )


if __name__ == "__main__":
    sys.exit(main())
