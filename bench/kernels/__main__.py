"""Times fusible blocks, and compares the bytes that each must move with the device's copy bandwidth.

`+bwd` rows run the forward and the backward pass, and count the traffic of both. A variant that
fuses one into the other can exceed 100%, as can a block that only reads.
"""

import sys
from collections.abc import Sequence
from typing import Any

from bench.harness import cli
from bench.harness.output import Results, number, numbers, ratio, table
from bench.harness.pool import Pool, share_compile_threads
from bench.harness.trial import Record
from bench.kernels.blocks import BLOCKS
from bench.kernels.trial import BlockTrial, copy_bytes_per_ms


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("bench.kernels", __doc__)
    cli.add_names(parser, "--blocks", BLOCKS, None, "(default: all)")
    cli.add_names(parser, "--variants", ("eager", "eagerlayout", "compile"), ["eager", "eagerlayout"])
    parser.add_argument("--profile", action="store_true", help="also list each block's kernels in the JSON")
    args = cli.parse(parser, argv)

    blocks, variants = args.blocks or list(BLOCKS), cli.eager_first(args.variants)
    share_compile_threads(min(args.workers, len(blocks)))
    results = Results(args)
    bandwidth = copy_bytes_per_ms(args.device, args.small)
    results.note(copy_bytes_per_ms=bandwidth)
    with Pool(args.device, args.workers, profile=args.profile) as pool:
        for variant in variants:
            trials = [BlockTrial(args.device, block, variant, args.small) for block in blocks]
            results.extend(pool.run(trials, cli.timeout_s(args, variant)))
    return results.finish([_table(results.records, variants, bandwidth)])


def _table(records: Sequence[Record], variants: Sequence[str], bandwidth: float) -> str:
    by_pass: dict[str, dict[str, Record]] = {}
    for record in records:
        for name, measured in record.get("passes", {}).items():
            label = record["block"] + (" +bwd" if name == "with_backward" else "")
            by_pass.setdefault(label, {})[record["variant"]] = measured
    return table(
        f"Copy bandwidth is {bandwidth / 1e6:.0f} GB/s. Lists are {'/'.join(variants)}, or eager's rivals.",
        ["", "MB", "kernel us", "% of copy", "wall speed-up", "error", "launches/replays"],
        [[label, *_cells(measured, variants, bandwidth)] for label, measured in by_pass.items()],
    )


def _cells(measured: dict[str, Record], variants: Sequence[str], bandwidth: float) -> list[str]:
    def each(field: str) -> list[Any]:
        return [measured.get(variant, {}).get(field) for variant in variants]

    minimum_bytes = next(iter(measured.values()))["bytes"]
    eager_ms, *rival_ms = each("step_ms")
    counters = measured.get("eagerlayout", {}).get("counters", {})
    return [
        number(minimum_bytes / 1e6, ".0f"),
        numbers((ms and ms * 1e3 for ms in each("gpu_ms")), ".0f"),
        numbers((ratio(100 * minimum_bytes / bandwidth, ms) for ms in each("gpu_ms")), ".0f"),
        numbers(ratio(eager_ms, ms) for ms in rival_ms),
        numbers(each("error")[1:], ".0e"),
        numbers((counters.get("launches"), counters.get("replays")), "d"),
    ]


if __name__ == "__main__":
    sys.exit(main())
