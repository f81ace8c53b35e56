"""The sum in a softmax, which needs no pass of its own over a row too long for registers."""

from __future__ import annotations

import math

import torch

from ...ir.program import Apply, Kind, Program, Reduce
from ...ir.scalar import FIRST, SECOND, Expression, Function
from .reductions import Reducer
from .tuning import Launch
from .writer import Writer

_LOWEST = torch.finfo(torch.float32).min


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
        line(f'{sample} = tl.where({self._mask()}, {self._operand()}, float("-inf"))')
        line(f"{ratio} = tl.exp2(tl.abs({sample} - {peaks}) * {-math.log2(math.e)})")
        line(f"{tile} = tl.where({sample} > {peaks}, tl.fma({tile}, {ratio}, 1.0), {tile} + {ratio})")
        line(f"{peaks} = tl.maximum({peaks}, {sample})")

    def after_loop(self) -> None:
        pass

    def _result(self) -> str:
        return self._over_tile(f"{self.name('tile')} * tl.exp({self.name('peaks')} - v{self._peak})")


def shortcut_for(writer: Writer, launch: Launch, number: int, instruction: Reduce) -> Reducer | None:
    program = writer.program
    loops_over_whole_rows = program.kind == Kind.ROWS and not program.width and not program.split
    if not loops_over_whole_rows or instruction.primitive.name != "sum":
        return None
    if instruction.primitive.dtype == torch.float32 and (powers := _powers_below_peak(program, instruction)):
        return SumOfPowers(writer, launch, number, instruction, *powers)
    return None


def _inputs(program: Program, number: int, expression: Expression) -> tuple[int, ...]:
    """An instruction's inputs if it applies `expression` to them, and takes no scalars."""
    match program.instructions[number]:
        case Apply(primitive, inputs) if primitive.expression == expression and not primitive.scalars:
            return inputs
    return ()


def _powers_below_peak(program: Program, total: Reduce) -> tuple[int, int] | None:
    for shifted in _inputs(program, total.input, Function.FAST_EXP(FIRST)):
        match _inputs(program, shifted, FIRST - SECOND):
            case (x, peak):
                match program.instructions[peak]:
                    case Reduce(top, input, guard) if (top.name, input, guard) == ("max", x, total.guard):
                        return x, peak
    return None
