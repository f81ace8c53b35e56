"""Times models on a host whose speed drifts, by running the variants' steps in turn in one process.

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
from bench.models.step import Step, default_dtype
from bench.models.suites import MODES, SUITES, find_model

DEFAULT_BATCH = 8


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.paired", description=__doc__)
    cli.add_names(parser, "--models", None, ["resnet50", "mobilenet_v2"], "as for `python -m bench`")
    cli.add_names(parser, "--suite", SUITES, None, "in place of --models, each at its own batch size")
    cli.add_names(parser, "--variants", VARIANTS, ["folded", "eagerlayout"])
    parser.add_argument("--device", type=torch.device, default="cpu", help="cuda or cpu (default: cpu)")
    parser.add_argument("--mode", choices=MODES, default="infer")
    parser.add_argument("--batch", type=cli.positive_int, help=f"(default: {DEFAULT_BATCH})")
    parser.add_argument("--seconds", type=cli.positive_float, default=20, help="for each model (default: 20)")
    args = parser.parse_args(argv)

    variants, rows = cli.eager_first(args.variants), []
    for name, batch in _batches(args).items():
        steps = [_warm_step(name, batch, each, args.mode == "train", args.device) for each in variants]
        rounds: list[list[float]] = []
        deadline = time.monotonic() + args.seconds
        while not rounds or time.monotonic() < deadline:
            rounds.append([latency_ms(step, args.device)[1] for step in steps])
        ratios = (statistics.median(each[0] / each[i] for each in rounds) for i in range(1, len(variants)))
        rows.append([name, number(statistics.median(each[0] for each in rounds)), *map(number, ratios)])
    title = f"Speed-up over eager, in {default_dtype(args.device)}."
    print(table(title, ["", "eager ms", *variants[1:]], rows))
    return 0


def _batches(args: argparse.Namespace) -> dict[str, int]:
    if not args.suite:
        return dict.fromkeys(args.models, args.batch or DEFAULT_BATCH)
    models = {name: model for suite in args.suite for name, model in SUITES[suite].items()}
    return {name: args.batch or model.batch for name, model in models.items() if args.mode in model.modes}


def _warm_step(model: str, batch: int, name: str, training: bool, device: torch.device) -> Step:
    variant = VARIANTS[name]()
    with device:
        workload = find_model(model).build(batch, False)
    workload.model.to(device)
    step = Step(workload, variant, device, default_dtype(device), training)
    variant.warm_up(step, device)
    return step


if __name__ == "__main__":
    sys.exit(main())
