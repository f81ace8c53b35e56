"""Times our step on the default stream, on a side stream, and in a CUDA graph that the program captures.

The windows of the three alternate in one process. `kernels` is the summed time of the step's kernels. A
graph's own kernels can be others: it stores its outputs in eager's layout, and a model may take another path
in a capture.
"""

import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from bench.harness import cli, profiling, timing
from bench.harness.output import Results, number, table
from bench.harness.pool import Pool
from bench.harness.trial import Record
from bench.harness.variants import VARIANTS
from bench.models.step import default_dtype
from bench.models.suites import MODES, SUITES, choose_models
from bench.models.trial import Case, CaseTrial

ROUNDS = 3
STEPS_BEFORE_CAPTURE = 3


@dataclass
class StreamsTrial(CaseTrial):
    small: bool
    seconds: float

    def expected_bytes(self) -> int:
        return 2 * super().expected_bytes()

    def prepare(self) -> Record:
        variant = VARIANTS["eagerlayout"]()
        self._step = self.case.warm_step(variant, self.device, self.small)
        self._side, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._side):
            for _ in range(STEPS_BEFORE_CAPTURE):
                self._step()
        with torch.cuda.graph(self._graph):
            self._output = self._step()
        variant.wait()
        return {}

    def measure(self) -> Record:
        default = torch.cuda.default_stream()
        ways: dict[str, tuple[torch.cuda.Stream, timing.Run]] = {
            "default_ms": (default, self._step),
            "side_ms": (self._side, self._step),
            "captured_ms": (default, self._graph.replay),
        }
        samples: dict[str, list[float]] = {name: [] for name in ways}
        for _ in range(ROUNDS):
            for name, (stream, run) in ways.items():
                with torch.cuda.stream(stream):
                    timed = timing.time_steps(run, self.device, self.seconds / ROUNDS / len(ways))
                samples[name].append(timed["step_ms"])
        return {name: statistics.median(values) for name, values in samples.items()}

    def profile(self) -> Record:
        self._step()
        return {
            "kernels_ms": sum(kernel.ms for kernel in profiling.record_kernels(self._step)),
            "graph": profiling.summarize(profiling.record_kernels(self._graph.replay)),
        }


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("bench.streams", __doc__)
    cli.add_names(parser, "--models", None, None, "as for `python -m bench`")
    cli.add_names(parser, "--suite", SUITES, None, "in place of --models")
    cli.add_names(parser, "--modes", MODES, list(MODES))
    parser.add_argument("--seconds", type=cli.positive_float, default=2, help="for each case (default: 2)")
    args = cli.parse(parser, argv)
    if args.device.type != "cuda":
        parser.error("streams and graphs need a GPU")

    dtype, results = default_dtype(args.device), Results(args)
    trials = [
        StreamsTrial(args.device, Case(name, mode, dtype, model.batch), args.small, args.seconds)
        for mode in args.modes
        for name, model in choose_models(parser, args.models, args.suite).items()
        if mode in model.modes
    ]
    with Pool(args.device, args.workers, profile=True) as pool:
        results.extend(pool.run(trials, cli.timeout_s(args, "eagerlayout")))
    return results.finish([_table(results.records)])


def _table(records: Sequence[Record]) -> str:
    fields = ("kernels_ms", "default_ms", "side_ms", "captured_ms")
    return table(
        "Milliseconds for a step.",
        [
            "",
            "kernels",
            "default",
            "side",
            "captured",
            "side/default",
            "captured/kernels",
            "captured/its own",
        ],
        [
            [
                f"{record['model']} {record['mode']}",
                *(number(record[field]) for field in fields),
                number(record["side_ms"] / record["default_ms"]),
                number(record["captured_ms"] / record["kernels_ms"]),
                number(record["captured_ms"] / record["graph"]["kernel_ms"]),
            ]
            for record in records
            if all(field in record for field in fields)
        ],
    )


if __name__ == "__main__":
    sys.exit(main())
