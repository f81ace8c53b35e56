"""Draws the speed-ups in the JSON results of `python -m bench` as a bar chart."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from bench.harness.trial import Record
from bench.models.report import Report
from bench.models.trial import Case

# In drawing order. The baselines differ in lightness as well as hue, so the chart reads in greyscale.
STYLES = {
    "channels_last": ("manual channels_last", "#cfd4da"),
    "folded": ("folded by hand", "#a3abb5"),
    "compile": ("torch.compile", "#7b8794"),
    "compile-graphs": ("torch.compile, CUDA graphs", "#3e4c59"),
    "eagerlayout": ("eagerlayout", "#ee4c2c"),
}
MODE_TITLES = {"train": "Training", "infer": "Inference"}
# Real text keeps the file small, and a fixed salt makes it the same on every run.
SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "eagerlayout", "font.size": 9}


def draw(report: Report, environment: Record) -> Figure:
    variants = [variant for variant in STYLES if variant in report.rivals]
    rows = 1 + max(len(cases) for cases in report.groups.values())
    size = (4.6 * len(report.groups), 1.3 + rows * (0.1 + 0.135 * len(variants)))
    figure = Figure(size, facecolor="white", layout="constrained")
    panels = figure.subplots(1, len(report.groups), sharex=True, squeeze=False)[0]
    for axes, ((dtype, mode), cases) in zip(panels, report.groups.items(), strict=True):
        _draw_panel(axes, report, cases, variants)
        axes.set_title(f"{MODE_TITLES[mode]}, {dtype}", loc="left", fontweight="bold")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    caption = f"Speed-up over stock eager ({environment['device']}, torch {environment['torch']})"
    figure.supxlabel(caption, fontsize="medium")
    return figure


def _draw_panel(axes: Any, report: Report, cases: Sequence[Case], variants: Sequence[str]) -> None:
    height = 0.8 / len(variants)
    for index, variant in enumerate(variants):
        speedups = [*(report.speedup(case, variant) for case in cases), report.mean_speedup(cases, variant)]
        offset = (index - (len(variants) - 1) / 2) * height
        label, color = STYLES[variant]
        positions = [row + offset for row in range(len(speedups))]
        bars = axes.barh(positions, [value or 0 for value in speedups], height, label=label, color=color)
        axes.bar_label(bars, [f"{value:.2f}" if value else "" for value in speedups], padding=2, fontsize=7)
    axes.set_yticks(range(len(cases) + 1), [*(case.model for case in cases), "geometric mean"])
    axes.get_yticklabels()[-1].set_fontweight("bold")
    axes.set_ylim(len(cases) + 0.6, -0.6)
    axes.axvline(1, color="#1f2933", linewidth=0.8, linestyle="--", zorder=0)
    axes.margins(x=0.1)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="a file from `python -m bench --json`")
    parser.add_argument("output", type=Path, help="the image to write, such as speedup.svg")
    args = parser.parse_args(argv)
    try:
        document = json.loads(args.results.read_text())
        report, environment = Report(document["results"]), document["environment"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{args.results} holds no results of `python -m bench`: {type(error).__name__}: {error}")
    if not report.rivals:
        parser.error(f"{args.results} holds no variant to compare with eager")
    try:
        with matplotlib.rc_context(SETTINGS):
            metadata = {"Date": None} if args.output.suffix == ".svg" else None
            draw(report, environment).savefig(args.output, metadata=metadata)
    except (OSError, ValueError) as error:
        parser.error(f"cannot write {args.output}: {error}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
