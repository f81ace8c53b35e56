"""Writes the Triton for one reduction: over a row in registers, in a loop, and across programs."""

from __future__ import annotations

import torch

from ..fusion.program import Reduce, widened
from . import casts
from .tuning import Launch
from .writer import Writer


class Reducer:
    """A sum, a mean, a maximum or a minimum. It leaves one partial result for each chunk of r."""

    fields: tuple[str, ...] = ("total",)
    # Whether it needs a loop over r, where the row is not held.
    loops = True

    def __init__(self, writer: Writer, launch: Launch, number: int, instruction: Reduce) -> None:
        self.number = number
        self.input = instruction.input
        self._writer = writer
        self._primitive = instruction.primitive
        self._kind = instruction.primitive.expression
        self._dtype = widened(instruction.primitive.inputs[0])
        self.type = casts.triton_type(self._dtype)
        self._tile = f"[{launch.x_block}, {launch.r_block}]"

    def name(self, field: str) -> str:
        return f"{field}{self.number}"

    def _operand(self) -> str:
        self._writer.value(self.input)
        operand = self._writer.operand(self._primitive, 0, self.input)
        whole = self._writer.groups[self.input] == {"x", "r"}
        return operand if whole else f"tl.broadcast_to({operand}, {self._tile})"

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

    def held(self) -> None:
        """Reduces a row that one tile holds."""
        tile = f"tl.where(r_mask, {self._operand()}, {self._neutral()})"
        self._writer.line(f"{self.name('total')} = {self._over_tile(tile)}")

    def before_loop(self) -> None:
        self._writer.line(f"{self.name('tile')} = tl.full({self._tile}, {self._neutral()}, {self.type})")

    def in_loop(self) -> None:
        self._add(self._operand(), "r_mask")

    def after_loop(self) -> None:
        self._writer.line(f"{self.name('total')} = {self._over_tile(self.name('tile'))}")

    def before_merge(self, first: dict[str, str]) -> None:
        """`first` has an expression for each field of the first chunk."""
        self.before_loop()

    def in_merge(self, partial: dict[str, str]) -> None:
        self._add(partial["total"], "chunk_mask")

    def after_merge(self) -> None:
        self.after_loop()

    def _result(self) -> str:
        total = self.name("total")
        return f"rt.divide({total}, r_extent.to({self.type}))" if self._kind == "mean" else total

    def finish(self) -> None:
        self._writer.define(self.number, casts.rounded(self._result(), self._primitive.dtype))


class Variance(Reducer):
    """Keeps a mean and the sum of squared deviations from it, which a large mean does not swamp."""

    fields = ("mean", "total")

    def _sum(self, tile: str) -> str:
        return f"tl.sum({tile}, 1, keep_dims=True)"

    def _zeros(self, *fields: str) -> None:
        for field in fields:
            self._writer.line(f"{self.name(field)} = tl.zeros({self._tile}, {self.type})")

    def held(self) -> None:
        line, operand, deviation = self._writer.line, self._operand(), self.name("deviation")
        mean = f"{self._sum(f'tl.where(r_mask, {operand}, 0)')} / r_extent.to({self.type})"
        line(f"{deviation} = tl.where(r_mask, {operand} - {mean}, 0)")
        line(f"{self.name('total')} = {self._sum(f'{deviation} * {deviation}')}")

    def before_loop(self) -> None:
        self._zeros("means", "squares")

    def in_loop(self) -> None:
        # Welford's update in each lane. Only the last turn is masked, so all lanes share one count.
        line = self._writer.line
        sample, delta, means, squares = map(self.name, ("sample", "delta", "means", "squares"))
        line(f"{sample} = tl.where(r_mask, {self._operand()}, {means})")
        line(f"{delta} = {sample} - {means}")
        line(f"{means} = tl.fma({delta}, 1 / turn.to({self.type}), {means})")
        line(f"{squares} = tl.fma({delta}, {sample} - {means}, {squares})")

    def after_loop(self) -> None:
        line = self._writer.line
        counts, means, mean, spread = map(self.name, ("counts", "means", "mean", "spread"))
        line(f"{counts} = lane_counts.to({self.type})")
        line(f"{mean} = {self._sum(f'{means} * {counts}')} / (stop - start).to({self.type})")
        line(f"{spread} = {means} - {mean}")
        squares = f"{self.name('squares')} + {counts} * {spread} * {spread}"
        line(f"{self.name('total')} = {self._sum(squares)}")

    def before_merge(self, first: dict[str, str]) -> None:
        self._writer.line(f"{self.name('pivot')} = {first['mean']}")
        self._zeros("shifts", "squares")

    def in_merge(self, partial: dict[str, str]) -> None:
        line = self._writer.line
        offset, weighted, shifts, squares = map(self.name, ("offset", "weighted", "shifts", "squares"))
        line(f"{offset} = {partial['mean']} - {self.name('pivot')}")
        line(f"{weighted} = chunk_counts.to({self.type}) * {offset}")
        line(f"{shifts} += tl.where(chunk_mask, {weighted}, 0)")
        line(f"{squares} += tl.where(chunk_mask, {partial['total']} + {weighted} * {offset}, 0)")

    def after_merge(self) -> None:
        shift, total = self.name("shift"), self.name("total")
        self._writer.line(f"{shift} = {self._sum(self.name('shifts'))}")
        self._writer.line(
            f"{total} = {self._sum(self.name('squares'))} - {shift} * ({shift} / r_extent.to({self.type}))"
        )

    def _result(self) -> str:
        (correction,) = self._writer.scalars[self.number]
        return f"rt.divide({self.name('total')}, r_extent.to({self.type}) - {correction})"


def reducer_for(writer: Writer, launch: Launch, number: int, instruction: Reduce) -> Reducer:
    kind = Variance if instruction.primitive.expression == "var" else Reducer
    return kind(writer, launch, number, instruction)
