"""Sums in softmax and cross entropy that need no pass of their own over a row too long for registers."""

from __future__ import annotations

import math

import torch

from ...ir.program import Address, Apply, Iota, Kind, Program, Reduce, Stride
from ...ir.scalar import FIRST, SECOND, Expression, Function
from .reductions import Reducer
from .tuning import Launch
from .writer import Writer

_LOWEST = torch.finfo(torch.float32).min
_ALONG_R = (Stride.UNIT,)


class SumOfPowers(Reducer):
    """Online softmax: sums exp(x - max(x)) in the pass that finds the maximum, with a peak for each lane."""

    def __init__(
        self, writer: Writer, launch: Launch, number: int, instruction: Reduce, x: int, peak: int
    ) -> None:
        super().__init__(writer, launch, number, instruction)
        self.input = x
        self._peak = peak

    def before_loop(self) -> None:
        super().before_loop()
        # Finite, so that minus infinity is some way below it.
        self._writer.line(f"{self.name('peaks')} = tl.full({self._tile}, {_LOWEST}, tl.float32)")

    def in_loop(self) -> None:
        line = self._writer.line
        sample, peaks, ratio, tile = map(self.name, ("sample", "peaks", "ratio", "tile"))
        line(f'{sample} = tl.where(r_mask, {self._operand()}, float("-inf"))')
        line(f"{ratio} = tl.exp2(tl.abs({sample} - {peaks}) * {-math.log2(math.e)})")
        line(f"{tile} = tl.where({sample} > {peaks}, tl.fma({tile}, {ratio}, 1.0), {tile} + {ratio})")
        line(f"{peaks} = tl.maximum({peaks}, {sample})")

    def after_loop(self) -> None:
        pass

    def _result(self) -> str:
        return self._over_tile(f"{self.name('tile')} * tl.exp({self.name('peaks')} - v{self._peak})")


class SumOfOne(Reducer):
    """The sum of a row that is zero except at one position. Only that position is evaluated: a gather."""

    loops = False

    def __init__(
        self, writer: Writer, launch: Launch, number: int, instruction: Reduce, index: int, position: int
    ) -> None:
        super().__init__(writer, launch, number, instruction)
        self._index, self._position, self._rows = index, position, launch.x_block

    def finish(self) -> None:
        writer, total = self._writer, self.name("total")
        writer.value(self._position)
        writer.hoist(self.input)
        writer.line(f"{total} = tl.zeros([{self._rows}, 1], {self.type})")
        # The `if` keeps these names apart from a later loop's, which have another shape.
        with writer.block("if r_extent > 0:"):
            writer.line(f"r = v{self._position} - start{self._index} + tl.zeros_like(x)")
            writer.line("r_mask = (r >= 0) & (r < r_extent)")
            writer.value(self.input)
            writer.line(f"{total} = tl.where(r_mask, {writer.operand(self._primitive, 0, self.input)}, 0)")
        super().finish()


def shortcut_for(writer: Writer, launch: Launch, number: int, instruction: Reduce) -> Reducer | None:
    program = writer.program
    loops_over_whole_rows = program.kind == Kind.ROWS and not program.width and not program.split
    if not loops_over_whole_rows or instruction.primitive.name != "sum":
        return None
    if instruction.primitive.dtype == torch.float32 and (powers := _powers_below_peak(program, instruction)):
        return SumOfPowers(writer, launch, number, instruction, *powers)
    if pick := _pick(writer, instruction):
        return SumOfOne(writer, launch, number, instruction, *pick)
    return None


def _inputs(program: Program, number: int, expression: Expression) -> tuple[int, ...]:
    """An instruction's inputs if it applies `expression` to them, and takes no scalars."""
    match program.instructions[number]:
        case Apply(primitive, inputs) if primitive.expression == expression and not primitive.scalars:
            return inputs
    return ()


def _under_casts(program: Program, number: int) -> int:
    while inputs := _inputs(program, number, FIRST):
        (number,) = inputs
    return number


def _powers_below_peak(program: Program, total: Reduce) -> tuple[int, int] | None:
    for shifted in _inputs(program, total.input, Function.FAST_EXP(FIRST)):
        match _inputs(program, shifted, FIRST - SECOND):
            case (x, peak):
                match program.instructions[peak]:
                    case Reduce(primitive, input) if (primitive.name, input) == ("max", x):
                        return x, peak
    return None


def _pick(writer: Writer, total: Reduce) -> tuple[int, int] | None:
    program = writer.program
    for condition in _inputs(program, _under_casts(program, total.input), Function.WHERE(FIRST, SECOND, 0))[
        :1
    ]:
        match _inputs(program, condition, Function.EQUAL(FIRST, SECOND)):
            case (positions, position) if "r" not in writer.groups[position] and program.r.loops == 1:
                index = _under_casts(program, positions)
                match program.instructions[index]:
                    case Iota(address=Address(x, r)) if r == _ALONG_R and set(x) <= {Stride.ZERO}:
                        return index, position
    return None
