"""Trains on inputs whose sizes keep changing, from a new process with no kernels cached.

`mask_rcnn` and `multi_scale` are timed over their first steps, compilation included. `image_sizes`
and `sequence_lengths` never repeat a size, and count what eagerlayout still compiles after the first few.
"""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from bench.dynamic.jobs import RACES, SWEEPS
from bench.dynamic.trials import RaceTrial, SweepTrial
from bench.harness import cli
from bench.harness.output import Results, number, table
from bench.harness.pool import Pool
from bench.harness.trial import Record, Trial

# The steps of a sweep in which compiling is expected.
EARLY_STEPS = 20


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("bench.dynamic", __doc__)
    cli.add_names(parser, "--jobs", [*RACES, *SWEEPS], None, "(default: all)")
    variants = ("eager", "channels_last", "eagerlayout", "compile")
    cli.add_names(parser, "--variants", variants, ["eager", "eagerlayout", "compile"])
    parser.add_argument("--steps", type=cli.positive_int, default=500, help="of a timed job (default: 500)")
    parser.add_argument("--sizes", type=cli.positive_int, default=200, help="of a sweep (default: 200)")
    parser.add_argument(
        "--time-limit",
        type=cli.positive_float,
        default=300,
        metavar="SECONDS",
        help="start no further step of a job after this long (default: 300)",
    )
    args = cli.parse(parser, argv)
    jobs = args.jobs or [*RACES, *SWEEPS]

    results = Results(args)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        Pool(args.device, args.workers, fresh_processes=True) as pool,
    ):
        trials: list[Trial] = [
            SweepTrial(
                args.device, job, "eagerlayout", args.small, args.sizes, args.time_limit, Path(scratch)
            )
            for job in jobs
            if job in SWEEPS and "eagerlayout" in args.variants
        ]
        trials += [
            RaceTrial(args.device, job, variant, args.small, args.steps, args.time_limit, Path(scratch))
            for variant in cli.eager_first(args.variants)
            for job in jobs
            if job in RACES
        ]
        if not trials:
            parser.error("these jobs count eagerlayout's kernels, and need it among --variants")
        timeout_s = args.time_limit + max(cli.timeout_s(args, variant) for variant in args.variants)
        results.extend(pool.run(trials, timeout_s))
    return results.finish([_sweep_table(results.records), _race_table(results.records)])


def _sweep_table(records: Sequence[Record]) -> str:
    def cells(counts: list[int]) -> list[str]:
        return [str(sum(counts[:EARLY_STEPS])), str(sum(counts[EARLY_STEPS:]))]

    return table(
        f"What eagerlayout builds in the first {EARLY_STEPS} sizes, and later.",
        ["", "sizes", "kernels", "later", "plans", "later"],
        [
            [r["job"], str(len(r["plans_built"])), *cells(r["kernels_compiled"]), *cells(r["plans_built"])]
            for r in records
            if "plans_built" in r
        ],
    )


def _race_table(records: Sequence[Record]) -> str:
    races = {(r["job"], r["variant"]): r["elapsed_s"] for r in records if "elapsed_s" in r}
    rows = []
    for (job, variant), elapsed_s in sorted(races.items(), key=lambda race: race[0][0]):
        eager_s = races.get((job, "eager"), [])
        steps, shared_steps = len(elapsed_s), min(len(elapsed_s), len(eager_s))
        speedup = eager_s[shared_steps - 1] / elapsed_s[shared_steps - 1] if shared_steps else None
        late_steps = steps // 4
        late_ms = (elapsed_s[-1] - elapsed_s[-1 - late_steps]) * 1e3 / late_steps if late_steps else None
        times = (number(value, ".1f") for value in (elapsed_s[0], elapsed_s[-1], late_ms))
        rows.append([f"{job} {variant}", str(steps), *times, number(speedup)])
    return table(
        "Time from the first step. The speed-up is over the steps that eager also completed.",
        ["", "steps", "first s", "total s", "ms/step, last quarter", "speed-up"],
        rows,
    )


if __name__ == "__main__":
    sys.exit(main())
