"""Times whole jobs, with their libraries, optimizers and logging, against stock eager.

Jobs compile and warm up together, and are then timed one at a time. Each variant of each job has a new
process, since jobs change global settings and start process groups.
"""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from bench.harness import cli
from bench.harness.output import Results
from bench.harness.pool import Pool, share_compile_threads
from bench.jobs import report
from bench.jobs.catalog import JOBS
from bench.jobs.trial import JobTrial

JOB_VARIANTS = ("eager", "eagerlayout", "compile", "compile-graphs")


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("bench.jobs", __doc__)
    cli.add_names(parser, "--jobs", JOBS, None, "(default: all)")
    cli.add_names(parser, "--variants", JOB_VARIANTS, JOB_VARIANTS)
    parser.add_argument(
        "--seconds", type=cli.positive_float, default=2.0, help="how long to time each case (default: 2)"
    )
    parser.add_argument("--profile", action="store_true", help="also record one step's GPU kernels")
    args = cli.parse(parser, argv)
    jobs, variants = args.jobs or list(JOBS), cli.eager_first(args.variants)

    results = Results(args)
    share_compile_threads(min(args.workers, len(jobs)))
    with (
        tempfile.TemporaryDirectory() as references,
        Pool(args.device, args.workers, profile=args.profile, fresh_processes=True) as pool,
    ):
        for variant in variants:
            print(f"{variant}:", file=sys.stderr)
            trials = []
            for job in jobs:
                trial = JobTrial(
                    args.device,
                    job,
                    variant,
                    args.small,
                    args.seconds,
                    reference=Path(references, f"{job}.pt"),
                    eager_peak_bytes=report.find(results.records, job, "eager").get("peak_bytes"),
                )
                if reason := JOBS[job].why_not(variant, args.device):
                    results.extend([{**trial.identity(), "not_applicable": reason}])
                else:
                    trials.append(trial)
            results.extend(pool.run(trials, cli.timeout_s(args, variant)))
    return results.finish(report.tables(results.records, jobs, variants))


if __name__ == "__main__":
    sys.exit(main())
