"""Times models on a CPU whose speed drifts, by running the variants' steps in turn in one process.

Each figure is the median, over rounds, of eager's time divided by the variant's.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Sequence

import torch

from bench.harness import cli
from bench.harness.output import number, table
from bench.harness.timing import latency_ms
from bench.harness.variants import VARIANTS
from bench.models.step import Step
from bench.models.suites import MODES, find_model

CPU = torch.device("cpu")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.paired", description=__doc__)
    cli.add_names(parser, "--models", None, ["resnet50", "mobilenet_v2"], "as for `python -m bench`")
    cli.add_names(parser, "--variants", VARIANTS, ["folded", "eagerlayout"])
    parser.add_argument("--mode", choices=MODES, default="infer")
    parser.add_argument("--batch", type=cli.positive_int, default=8)
    parser.add_argument("--seconds", type=cli.positive_float, default=20, help="for each model (default: 20)")
    args = parser.parse_args(argv)

    variants, rows = cli.eager_first(args.variants), []
    for name in args.models:
        steps = [_warm_step(name, args.batch, variant, args.mode == "train") for variant in variants]
        rounds: list[list[float]] = []
        deadline = time.monotonic() + args.seconds
        while not rounds or time.monotonic() < deadline:
            rounds.append([latency_ms(step, CPU)[1] for step in steps])
        ratios = (statistics.median(each[0] / each[i] for each in rounds) for i in range(1, len(variants)))
        rows.append([name, number(statistics.median(each[0] for each in rounds)), *map(number, ratios)])
    print(table("Speed-up over eager, in float32.", ["", "eager ms", *variants[1:]], rows))
    return 0


def _warm_step(model: str, batch: int, name: str, training: bool) -> Step:
    variant = VARIANTS[name]()
    step = Step(find_model(model).build(batch, False), variant, CPU, "fp32", training)
    variant.warm_up(step, CPU)
    return step


if __name__ == "__main__":
    sys.exit(main())
