"""Writes the Triton for one reduction: persistent (the row in registers), looped, or split into chunks."""

from __future__ import annotations

import torch

from ...ir.program import HALVES, Apply, Reduce, widened
from . import casts
from .tuning import Launch
from .writer import Writer

MOMENTS = ("welford_mean", "var")
# This many equal values of 11 significant bits add up exactly in float32's 24.
EXACT_HALF_TERMS = 1 << 13


class Reducer:
    """A sum, a mean, a maximum or a minimum. It leaves one partial result for each chunk of r."""

    fields: tuple[str, ...] = ("total",)

    def __init__(self, writer: Writer, launch: Launch, number: int, instruction: Reduce) -> None:
        self.number = number
        # The instructions that it defines.
        self.results = [number]
        self.input = instruction.input
        self._writer = writer
        self._guard = instruction.guard
        self._primitive = instruction.primitive
        self._kind = instruction.primitive.name
        self._dtype = widened(instruction.primitive.inputs[0])
        self.type = casts.triton_type(self._dtype)
        self._lanes = launch.r_block
        self._tile = f"[{launch.x_block}, {launch.r_block}]"

    def name(self, field: str) -> str:
        return f"{field}{self.number}"

    def _operand(self) -> str:
        self._writer.value(self.input)
        operand = self._writer.operand(self._primitive, 0, self.input)
        whole = self._writer.groups[self.input] == {"x", "r"}
        return operand if whole else f"tl.broadcast_to({operand}, {self._tile})"

    def _mask(self) -> str:
        return "r_mask" if self._guard is None else f"r_mask & {self._writer.value(self._guard)}"

    def _neutral(self) -> str:
        if self._kind in ("sum", "mean"):
            return "0"
        if self._dtype.is_floating_point:
            return 'float("-inf")' if self._kind == "max" else 'float("inf")'
        return str(getattr(torch.iinfo(self._dtype), "min" if self._kind == "max" else "max"))

    def _over_tile(self, tile: str) -> str:
        if self._kind in ("sum", "mean"):
            return f"tl.sum({tile}, 1, keep_dims=True)"
        return f"rt.{self._kind}_over({tile}, 1)"

    def _add(self, operand: str, mask: str) -> None:
        tile, term = self.name("tile"), f"tl.where({mask}, {operand}, {self._neutral()})"
        combined = (
            f"{tile} + {term}" if self._kind in ("sum", "mean") else f"rt.{self._kind}imum({tile}, {term})"
        )
        self._writer.line(f"{tile} = {combined}")

    def persistent(self) -> None:
        """Reduces a row that fits in one tile."""
        tile = f"tl.where({self._mask()}, {self._operand()}, {self._neutral()})"
        self._writer.line(f"{self.name('total')} = {self._over_tile(tile)}")

    def before_loop(self) -> None:
        self._writer.line(f"{self.name('tile')} = tl.full({self._tile}, {self._neutral()}, {self.type})")

    def in_loop(self) -> None:
        self._add(self._operand(), self._mask())

    def after_loop(self) -> None:
        self._writer.line(f"{self.name('total')} = {self._over_tile(self.name('tile'))}")

    def in_merge(self, partial: dict[str, str]) -> None:
        self._add(partial["total"], "chunk_mask")

    def after_merge(self) -> None:
        self.after_loop()

    def _result(self) -> str:
        total = self.name("total")
        return f"rt.divide({total}, r_extent.to({self.type}))" if self._kind == "mean" else total

    def finish(self) -> None:
        self._writer.define(self.number, casts.rounded(self._result(), self._primitive.dtype))


class Moments(Reducer):
    """Every variance and Welford mean of one input, from a mean and the sum of squared deviations from it.

    The mean of equal values is exact at each stage, so their deviations are zero.
    """

    fields = ("mean", "total")

    def _sum(self, tile: str) -> str:
        return f"tl.sum({tile}, 1, keep_dims=True)"

    def _is_widened_half(self) -> bool:
        match self._writer.program.instructions[self.input]:
            case Apply(primitive, (source,)) if primitive.name == "cast":
                return self._writer.dtypes[source] in HALVES
        return False

    def persistent(self) -> None:
        line, operand, count = self._writer.line, self._operand(), f"r_extent.to({self.type})"
        samples, mean, deviation = map(self.name, ("samples", "mean", "deviation"))
        line(f"{samples} = tl.where(r_mask, {operand}, 0)")
        if self._is_widened_half() and self._lanes <= EXACT_HALF_TERMS:
            # Scaling by a power of two is exact too, and keeps a bfloat16 sum in range.
            scale = 1 / self._lanes
            line(f"{mean} = rt.divide({self._sum(f'{samples} * {scale}')}, {count} * {scale})")
        else:
            line(f"{mean} = rt.weighted_mean({samples}, r_mask.to({self.type}), {count})")
        line(f"{deviation} = tl.where(r_mask, {operand} - {mean}, 0)")
        line(f"{self.name('total')} = {self._sum(f'{deviation} * {deviation}')}")

    def before_loop(self) -> None:
        for field in ("means", "squares"):
            self._writer.line(f"{self.name(field)} = tl.zeros({self._tile}, {self.type})")

    def in_loop(self) -> None:
        # Welford's update in each lane. Only the last iteration is masked, so all lanes share one count.
        line = self._writer.line
        sample, delta, means, squares = map(self.name, ("sample", "delta", "means", "squares"))
        line(f"{sample} = tl.where(r_mask, {self._operand()}, {means})")
        line(f"{delta} = {sample} - {means}")
        line(f"{means} = tl.fma({delta}, 1 / iteration.to({self.type}), {means})")
        line(f"{squares} = tl.fma({delta}, {sample} - {means}, {squares})")

    def after_loop(self) -> None:
        self._merge_lanes("(stop - start)")

    def _merge_lanes(self, count: str) -> None:
        line = self._writer.line
        counts, means, mean, spread = map(self.name, ("counts", "means", "mean", "spread"))
        line(f"{counts} = lane_counts.to({self.type})")
        line(f"{mean} = rt.weighted_mean({means}, {counts}, {count}.to({self.type}))")
        line(f"{spread} = {means} - {mean}")
        squares = f"{self.name('squares')} + {counts} * {spread} * {spread}"
        line(f"{self.name('total')} = {self._sum(squares)}")

    def in_merge(self, partial: dict[str, str]) -> None:
        # Chan's update in each lane. Only the last chunk is short, so all lanes share one count so far.
        line = self._writer.line
        seen, added, share, delta = map(self.name, ("seen", "added", "share", "delta"))
        means, squares = self.name("means"), self.name("squares")
        line(f"{seen} = (first_chunk // {self._lanes} * r_chunk).to({self.type})")
        line(f"{added} = chunk_counts.to({self.type})")
        # Division is approximate, but the first share must be exactly one.
        line(f"{share} = tl.where({seen} > 0, {added} / ({seen} + {added}), 1)")
        line(f"{delta} = tl.where(chunk_mask, {partial['mean']} - {means}, 0)")
        line(f"{means} = tl.fma({delta}, {share}, {means})")
        line(f"{squares} += tl.where(chunk_mask, {partial['total']}, 0)")
        line(f"{squares} = tl.fma({seen} * {share} * {delta}, {delta}, {squares})")

    def after_merge(self) -> None:
        self._merge_lanes("r_extent")

    def finish(self) -> None:
        for number in self.results:
            match self._writer.scalars[number]:
                case [correction]:
                    result = f"rt.divide({self.name('total')}, r_extent.to({self.type}) - {correction})"
                case _:
                    result = self.name("mean")
            self._writer.define(number, result)
