"""Times whole models, in training and inference, against stock eager.

Cases compile and warm up together, and are then timed one at a time. Times to the first step
therefore include contention for the CPU, and profit from what an earlier variant loaded in the same
process or left in a disk cache. For clean ones, pass `--workers 1 --fresh-processes`.
"""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from bench.harness import cli
from bench.harness.output import Results
from bench.harness.pool import Pool, share_compile_threads
from bench.harness.variants import VARIANTS
from bench.models.report import Report
from bench.models.step import DTYPES, default_dtype
from bench.models.suites import MODES, SUITES, choose_models
from bench.models.trial import Case, ModelTrial


def main(argv: Sequence[str] | None = None) -> int:
    args, cases = _parse(argv)
    results = Results(args)
    share_compile_threads(min(args.workers, len(cases)))
    with (
        tempfile.TemporaryDirectory() as references,
        Pool(args.device, args.workers, profile=args.profile, fresh_processes=args.fresh_processes) as pool,
    ):
        for variant in cli.eager_first(args.variants):
            print(f"{variant}:", file=sys.stderr)
            so_far = Report(results.records)
            trials = [
                ModelTrial(
                    args.device,
                    case,
                    variant,
                    args.small,
                    args.seconds,
                    reference=Path(references, f"{index}.pt"),
                    eager_peak_bytes=so_far.value(case, "eager", "peak_bytes"),
                )
                for index, case in enumerate(cases)
                if case.supports(variant)
            ]
            results.extend(pool.run(trials, cli.timeout_s(args, variant)))
    report = Report(results.records)
    results.note(geometric_means=report.geometric_means())
    return results.finish(report.tables())


def _parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, list[Case]]:
    parser = cli.make_parser("bench", __doc__)
    cli.add_names(parser, "--suite", SUITES, ["main"])
    cli.add_names(
        parser, "--models", None, None, "in place of a suite: its models, torchvision:NAME, timm:NAME"
    )
    cli.add_names(parser, "--variants", VARIANTS, ["eager", "channels_last", "eagerlayout", "compile"])
    cli.add_names(parser, "--modes", MODES, MODES)
    cli.add_names(parser, "--dtype", DTYPES, None, "(default: bf16 autocast on a GPU, fp32 on a CPU)")
    parser.add_argument("--batch", type=cli.positive_int, help="in place of each model's own batch size")
    parser.add_argument(
        "--seconds", type=cli.positive_float, default=0.4, help="how long to time each case (default: 0.4)"
    )
    parser.add_argument(
        "--profile", action="store_true", help="also record one step's GPU kernels; implies --fresh-processes"
    )
    parser.add_argument("--fresh-processes", action="store_true", help="give each variant a new process")
    args = cli.parse(parser, argv)

    models = choose_models(parser, args.models, args.suite)
    cases = [
        Case(name, mode, dtype, args.batch or model.batch_size(args.small))
        for dtype in args.dtype or [default_dtype(args.device)]
        for mode in args.modes
        for name, model in models.items()
        if mode in model.modes
    ]
    if not cases:
        parser.error("none of these models runs in these modes")
    return args, cases


if __name__ == "__main__":
    sys.exit(main())
