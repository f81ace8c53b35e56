"""Renders scalar expressions as Triton."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ...ir.program import Primitive
from ...ir.scalar import Call, Expression, Function, Literal, Operand
from . import casts

F = Function

# Each with its precedence in Python.
_OPERATORS = {
    F.EQUAL: ("==", 1),
    F.UNEQUAL: ("!=", 1),
    F.LESS: ("<", 1),
    F.LESS_OR_EQUAL: ("<=", 1),
    F.GREATER: (">", 1),
    F.GREATER_OR_EQUAL: (">=", 1),
    F.OR: ("|", 2),
    F.XOR: ("^", 3),
    F.AND: ("&", 4),
    F.ADD: ("+", 5),
    F.SUBTRACT: ("-", 5),
    F.MULTIPLY: ("*", 6),
    F.FAST_DIVIDE: ("/", 6),
    F.INTEGER_DIVIDE: ("//", 6),
}
_TIGHTEST = 7
_IN_RT = (
    *(F.DIVIDE, F.NEGATE, F.MAXIMUM, F.MINIMUM, F.FMOD, F.FLOOR_DIVIDE, F.REMAINDER),
    *(F.ROUND_FP16, F.ROUND_BF16, F.SQRT, F.COARSE_ERF, F.DROPOUT_KEEPS),
)
# Any other function is libdevice's.
_NAMES = {
    **{function: f"rt.{function.name.lower()}" for function in _IN_RT},
    F.FMA: "tl.fma",
    F.ABS: "tl.abs",
    F.WHERE: "tl.where",
    F.FAST_EXP: "tl.exp",
}


def render(primitive: Primitive, operands: Sequence[str]) -> str:
    dtype = primitive.computes_in

    def text(expression: Expression | None, binding: int = 0) -> str:
        """`binding` is the precedence below which an operator needs parentheses."""
        match expression:
            case Operand(position):
                return operands[position]
            case Literal(value):
                # Triton rounds a bare literal to float32.
                is_long = dtype == torch.float64 and torch.tensor(value, dtype=torch.float32).item() != value
                return f"tl.full([], {value!r}, tl.float64)" if is_long else repr(value)
            case Call(F.INVERT, (operand,)):
                return f"~{text(operand, _TIGHTEST)}"
            case Call(F.AS_NUMBER, (operand,)):
                return f"{text(operand, _TIGHTEST)}.to({casts.triton_type(dtype)})"
            case Call(function, (left, right)) if function in _OPERATORS:
                symbol, precedence = _OPERATORS[function]
                # Comparisons would chain.
                both = f"{text(left, max(precedence, 2))} {symbol} {text(right, precedence + 1)}"
                return f"({both})" if precedence < binding else both
            case Call(function, arguments):
                name = _NAMES.get(function, f"libdevice.{function.name.lower()}")
                return f"{name}({', '.join(map(text, arguments))})"
        raise ValueError(f"{primitive.name} has no expression")

    return text(primitive.expression)
