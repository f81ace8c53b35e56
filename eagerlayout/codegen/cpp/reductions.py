"""Chooses an accumulator from rt/reductions.h for each reduction."""

from __future__ import annotations

from dataclasses import dataclass

from ...ir.program import Reduce, SumOfRows
from . import expressions
from .writer import Writer

_TYPES = {
    "sum": "Sum<{}, {}>",
    "mean": "Sum<{}, {}>",
    "var": "Moments<{}, {}>",
    "welford_mean": "Moments<{}, {}>",
    "max": "Extreme<{}, {}, true>",
    "min": "Extreme<{}, {}, false>",
}
_RESULTS = {"mean": "mean(r_extent)", "max": "extreme()", "min": "extreme()"}


@dataclass(frozen=True)
class Accumulator:
    writer: Writer
    type: str
    # The instructions that it defines, such as a mean and a variance. They all read one input.
    results: dict[int, Reduce | SumOfRows]

    @property
    def name(self) -> str:
        return f"total{min(self.results)}"

    @property
    def input(self) -> int:
        return self._first.input

    @property
    def sums_rows(self) -> bool:
        return isinstance(self._first, SumOfRows)

    @property
    def _first(self) -> Reduce | SumOfRows:
        return self.results[min(self.results)]

    def add(self, owner: str = "") -> None:
        """`owner` is the C++ that comes before the accumulator's name."""
        term = self.writer.value(self.input, self._first.primitive.inputs[0])
        self.writer.line(f"{owner}{self.name}.add({term}, lanes);")

    def finish(self, owner: str = "") -> None:
        for number, instruction in self.results.items():
            primitive = instruction.primitive
            call = _RESULTS.get(primitive.name, f"{primitive.name}({', '.join(self.writer.scalars[number])})")
            self.writer.define(number, expressions.rounded(f"{owner}{self.name}.{call}", primitive.dtype))


def accumulators(writer: Writer) -> list[Accumulator]:
    found: dict[object, Accumulator] = {}
    for number, instruction in enumerate(writer.program.instructions):
        if isinstance(instruction, Reduce | SumOfRows):
            dtype = instruction.primitive.inputs[0]
            is_along = isinstance(instruction, Reduce) and writer.along == "r"
            kind = _TYPES[instruction.primitive.name].format(expressions.element(dtype), str(is_along).lower())
            shared = found.setdefault((kind, instruction.input, dtype), Accumulator(writer, kind, {}))
            shared.results[number] = instruction
    return list(found.values())
