"""Times threads that serve one model side by side, each on a stream of its own.

Each thread runs a batch and waits for it. A figure is the wall time over the number of batches served.
"""

import statistics
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from bench.harness import cli
from bench.harness.output import Results, number, table
from bench.harness.pool import Pool
from bench.harness.trial import Record
from bench.harness.variants import VARIANTS
from bench.models.step import Step, default_dtype
from bench.models.suites import choose_models
from bench.models.trial import Case, CaseTrial

THREADS = (1, 2, 4)
NAMES = ("eager", "eagerlayout")
ROUNDS = 3


@dataclass
class ThreadsTrial(CaseTrial):
    small: bool
    batches: int

    def prepare(self) -> Record:
        self._streams = [torch.Stream(self.device) for _ in range(max(THREADS))]
        self._steps = {}
        for name in NAMES:
            variant = VARIANTS[name]()
            self._steps[name] = self.case.warm_step(variant, self.device, self.small)
            self._ms_per_batch(self._steps[name], max(THREADS))
            variant.wait()
        return {}

    def measure(self) -> Record:
        samples: dict[str, list[float]] = {}
        for _ in range(ROUNDS):
            for name, step in self._steps.items():
                for threads in THREADS:
                    samples.setdefault(f"{name} {threads}", []).append(self._ms_per_batch(step, threads))
        return {"ms": {column: statistics.median(values) for column, values in samples.items()}}

    def _ms_per_batch(self, step: Step, threads: int) -> float:
        def serve(stream: torch.Stream) -> None:
            for _ in range(self.batches):
                with stream:
                    step()
                stream.synchronize()

        torch.accelerator.synchronize(self.device)
        start = time.perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(serve, self._streams[:threads]))
        return (time.perf_counter() - start) * 1e3 / (self.batches * threads)


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("bench.threads", __doc__)
    cli.add_names(parser, "--models", None, ["resnet50"], "as for `python -m bench`")
    parser.add_argument("--batch", type=cli.positive_int, default=64, help="(default: 64)")
    parser.add_argument("--batches", type=cli.positive_int, default=20, help="for each thread (default: 20)")
    args = cli.parse(parser, argv)
    if args.device.type != "cuda":
        parser.error("streams need a GPU")

    dtype, results = default_dtype(args.device), Results(args)
    trials = [
        ThreadsTrial(args.device, Case(name, "infer", dtype, args.batch), args.small, args.batches)
        for name in choose_models(parser, args.models, [])
    ]
    with Pool(args.device, args.workers) as pool:
        results.extend(pool.run(trials, cli.timeout_s(args, "eagerlayout")))
    columns = [f"{name} {threads}" for name in NAMES for threads in THREADS]
    rows = [
        [record["model"], *(number(record["ms"][column]) for column in columns)]
        for record in results.records
        if "ms" in record
    ]
    return results.finish([table("Milliseconds for a batch, by number of threads.", ["", *columns], rows)])


if __name__ == "__main__":
    sys.exit(main())
