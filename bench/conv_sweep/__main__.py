"""Times convolutions in contiguous and channels-last layout, beside the cost of converting.

It is the evidence for eagerlayout's routing rules. All but the `ours` columns are stock PyTorch, with
default cuDNN settings. Times are those of the kernels alone.
"""

import sys
from collections.abc import Sequence

from bench.conv_sweep.layers import LAYERS, Layer, model_layers
from bench.conv_sweep.trials import DTYPES, SIZES, EpilogueTrial, LayoutTrial
from bench.harness import cli
from bench.harness.output import Results, number, numbers, table
from bench.harness.pool import Pool
from bench.harness.trial import Record, Trial

EPILOGUES = (
    "conv",
    "conv_relu",
    "conv_add_relu",
    "mm",
    "addmm",
    "addmm_relu",
    "ours_relu",
    "ours_add_relu",
    "pass",
    "backward",
    "ours_backward",
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("bench.conv_sweep", __doc__)
    cli.add_names(parser, "--dtype", DTYPES, None, "(default: all on a GPU, fp32 on a CPU)")
    parser.add_argument(
        "--epilogues", action="store_true", help="also time fused epilogues on three models' convolutions"
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="keep the layers whose names contain this")
    args = cli.parse(parser, argv)
    dtypes = args.dtype or (list(DTYPES) if args.device.type == "cuda" else ["fp32"])

    def selected(layers: dict[str, Layer]) -> list[tuple[str, Layer]]:
        return [(n, layer.shrunk() if args.small else layer) for n, layer in layers.items() if args.only in n]

    trials: list[Trial] = [LayoutTrial(args.device, *layer, dtypes) for layer in selected(LAYERS)]
    if args.epilogues:
        trials += [EpilogueTrial(args.device, *layer) for layer in selected(model_layers())]
    if not trials:
        parser.error(f"argument --only: no layer's name contains {args.only!r}")

    results = Results(args)
    with Pool(args.device, args.workers) as pool:
        results.extend(pool.run(trials, cli.timeout_s(args)))
    measured = [record for record in results.records if "points" in record]
    layouts = [record for record in measured if record["layer"] in LAYERS]
    epilogues = [record for record in measured if record["layer"] not in LAYERS]
    return results.finish([_epilogue_table(epilogues), _layout_table(layouts, dtypes)])


def _layout_table(records: Sequence[Record], dtypes: Sequence[str]) -> str:
    def speedups(point: Record, name: str = "channels_last") -> str:
        if f"{name}_forward_ms" not in point:
            return ""
        forward, backward = point["contiguous_forward_ms"], point["contiguous_backward_ms"]
        new_forward, new_backward = point[f"{name}_forward_ms"], point[f"{name}_backward_ms"]
        return numbers([forward / new_forward, (forward + backward) / (new_forward + new_backward)], ".1f")

    def costs(point: Record) -> str:
        names = ("contiguous_forward", "convert_input", "convert_output")
        return numbers((point[f"{name}_ms"] * 1e3 for name in names), ".0f")

    def row(layer: str, points: Sequence[Record]) -> list[str]:
        return [layer, *map(speedups, points), speedups(points[-1], "ours"), costs(points[-1])]

    return table(
        "Speed-up of channels-last: forward/with backward. `ours` is that of our kernel for groups. Last\n"
        "column: microseconds of the contiguous forward/converting its input/converting its output.\n"
        f"Those two are at the large size in {dtypes[-1]}.",
        ["", *(f"{dtype} {size[0].upper()}" for dtype in dtypes for size in SIZES), "ours", "us"],
        [row(record["layer"], record["points"]) for record in records],
    )


def _epilogue_table(records: Sequence[Record]) -> str:
    def cells(point: Record) -> list[str]:
        times = (point.get(f"{name}_ms") for name in EPILOGUES)
        return [number(ms and ms * 1e3, ".0f") for ms in times]

    return table(
        "Microseconds in bf16, channels-last. `pass` reads and writes the output once.",
        ["", *(name.replace("conv_", "+") for name in EPILOGUES)],
        [[record["layer"], *cells(record["points"][0])] for record in records],
    )


if __name__ == "__main__":
    sys.exit(main())
