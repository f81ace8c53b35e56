"""Turns the model benchmark's records into speed-ups and tables."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from bench.harness.output import MISSING, number, numbers, ratio, table
from bench.harness.trial import GIB, Record
from bench.models.trial import Case

NOISY_SPREAD = 0.1

COUNTERS = {
    "hidden_convs": "hidden",
    "restores": "restores",
    "fused_ops": "fused",
    "launches": "launches",
    "replays": "replays",
    "folds": "folds",
    "python_calls": "python",
    "plans_built": "plans",
}


class Report:
    def __init__(self, records: Sequence[Record]) -> None:
        self._records = {(Case.of(record), record["variant"]): record for record in records}
        self.variants = list(dict.fromkeys(variant for _, variant in self._records))
        self.rivals = [variant for variant in self.variants if variant != "eager"]
        self.groups: dict[tuple[str, str], list[Case]] = {}
        for case, _ in self._records:
            cases = self.groups.setdefault((case.dtype, case.mode), [])
            if case not in cases:
                cases.append(case)

    def value(self, case: Case, variant: str, field: str) -> Any:
        return self._records.get((case, variant), {}).get(field)

    def speedup(self, case: Case, variant: str) -> float | None:
        return ratio(self.value(case, "eager", "step_ms"), self.value(case, variant, "step_ms"))

    def mean_speedup(self, cases: Sequence[Case], variant: str) -> float | None:
        """A model with no convolution to convert counts as 1. If any case failed there is no mean."""
        if not any(case.supports(variant) for case in cases):
            return None
        return _geometric_mean([self.speedup(c, variant) if c.supports(variant) else 1.0 for c in cases])

    def mean_memory_ratio(self, cases: Sequence[Case], variant: str) -> float | None:
        return _geometric_mean([self._memory_ratio(case, variant) for case in cases])

    def geometric_means(self) -> list[Record]:
        return [
            {
                "dtype": dtype,
                "mode": mode,
                "variant": variant,
                "speedup": self.mean_speedup(cases, variant),
                "peak_memory_ratio": self.mean_memory_ratio(cases, variant),
            }
            for (dtype, mode), cases in self.groups.items()
            for variant in self.rivals
        ]

    def tables(self) -> list[str]:
        return [self._error_table(), self._counter_table(), self._profile_table(), self._speed_table()]

    def _speed_table(self) -> str:
        rows = []
        for (dtype, mode), cases in self.groups.items():
            for case in cases:
                rows.append(
                    [
                        self._label(case),
                        number(self.value(case, "eager", "step_ms")),
                        *(self._speedup_cell(case, variant) for variant in self.rivals),
                        numbers(self._each(case, "host_ms"), ".1f"),
                        number(ratio(self.value(case, "eager", "peak_bytes"), GIB)),
                        numbers(self._memory_ratio(case, variant) for variant in self.rivals),
                        numbers(self._each(case, "first_step_s"), ".1f"),
                    ]
                )
            memory = (self.mean_memory_ratio(cases, variant) for variant in self.rivals)
            speedups = (number(self.mean_speedup(cases, variant)) for variant in self.rivals)
            rows.append([f"GEOMEAN {mode} {dtype}", "", *speedups, "", "", numbers(memory), ""])
        return table(
            f"Speed-up over eager (~: windows differ by over {NOISY_SPREAD:.0%}). "
            f"Lists are {'/'.join(self.variants)}.",
            ["", "eager ms", *self.rivals, "host ms", "GiB", "x eager's", "first step s"],
            rows,
        )

    def _error_table(self) -> str:
        def cell(case: Case, variant: str) -> str:
            errors = [self.value(case, variant, field) for field in ("output_error", "gradient_error")]
            text = numbers(errors if case.mode == "train" else errors[:1], ".0e")
            return text + ("*" if self.value(case, variant, "strides_match") is False else "")

        return table(
            "Relative error of output/gradients (*: strides differ). Compiled dropout draws other masks.",
            ["", *self.rivals],
            [
                [self._label(case), *(cell(case, variant) for variant in self.rivals)]
                for case in self._cases()
                if self.rivals
            ],
        )

    def _counter_table(self) -> str:
        return counter_table(
            (self._label(case), self._records.get((case, "eagerlayout"), {})) for case in self._cases()
        )

    def _profile_table(self) -> str:
        rows = [
            [
                self._label(case),
                numbers(self._each(case, "kernel_ms"), ".1f"),
                numbers(self._each(case, "floor_ms"), ".1f"),
                numbers(self._each(case, "kernel_count"), "d"),
                numbers(self._each(case, "transpose_count"), "d"),
                numbers(self._each(case, "transpose_ms"), ".1f"),
            ]
            for case in self._cases()
            if any(self._each(case, "kernel_count"))
        ]
        title = f"Kernels of one step, as {'/'.join(self.variants)}."
        return table(title, ["", "ms", "floor ms", "count", "transposes", "their ms"], rows)

    def _speedup_cell(self, case: Case, variant: str) -> str:
        if (speedup := self.speedup(case, variant)) is None:
            return "FAILED" if self.value(case, variant, "failure") else MISSING
        noisy = any(self.value(case, name, "step_spread") > NOISY_SPREAD for name in ("eager", variant))
        return ("~" if noisy else "") + number(speedup)

    def _memory_ratio(self, case: Case, variant: str) -> float | None:
        return ratio(self.value(case, variant, "peak_bytes"), self.value(case, "eager", "peak_bytes"))

    def _each(self, case: Case, field: str) -> list[Any]:
        return [self.value(case, variant, field) for variant in self.variants]

    def _cases(self) -> Iterator[Case]:
        for cases in self.groups.values():
            yield from cases

    def _label(self, case: Case) -> str:
        several_dtypes = len({dtype for dtype, _ in self.groups}) > 1
        return f"{case.model} {case.mode}" + (f" {case.dtype}" if several_dtypes else "")


def counter_table(labelled_records: Iterable[tuple[str, Record]]) -> str:
    rows = [
        [label, *(str(counters[name]) for name in COUNTERS), number(record.get("full_speed_s"), ".1f")]
        for label, record in labelled_records
        if (counters := record.get("counters"))
    ]
    title = "eagerlayout's counters for one warm step, and seconds to full speed."
    return table(title, ["", *COUNTERS.values(), "s"], rows)


def _geometric_mean(values: Sequence[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return statistics.geometric_mean(present) if len(present) == len(values) else None
