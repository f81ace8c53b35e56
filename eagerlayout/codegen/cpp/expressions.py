"""Renders scalar expressions, and conversions between dtypes, as C++ on the vectors of rt/vectors.h."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ...ir.program import HALVES, Primitive, widened
from ...ir.scalar import TRANSCENDENTAL, Call, Expression, Function, Literal, Operand

F = Function

# The element of the vector that carries each dtype.
_ELEMENTS = {
    torch.bool: "i32",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float32: "f32",
    torch.float64: "f64",
}
_FORMATS = {torch.bool: "Boolean<>", torch.bfloat16: "BFloat16<>", torch.float16: "Float16<>"}

_ARITHMETIC = {
    F.ADD: "+",
    F.SUBTRACT: "-",
    F.MULTIPLY: "*",
    F.DIVIDE: "/",
    F.FAST_DIVIDE: "/",
    F.INTEGER_DIVIDE: "/",
    F.AND: "&",
    F.OR: "|",
    F.XOR: "^",
}
_COMPARISONS = {
    F.EQUAL: "==",
    F.UNEQUAL: "!=",
    F.LESS: "<",
    F.LESS_OR_EQUAL: "<=",
    F.GREATER: ">",
    F.GREATER_OR_EQUAL: ">=",
}
_PREFIXES = {F.NEGATE: "-", F.INVERT: "~"}
_INLINE_IN_FLOAT32 = (F.EXP, F.TANH, F.ERF, F.COARSE_ERF)

# A kernel whose text has this in it must be linked with Sleef and the C library.
LIBRARY_CALL = "library::"


def element(dtype: torch.dtype) -> str:
    return _ELEMENTS[widened(dtype)]


def storage_format(dtype: torch.dtype) -> str:
    return _FORMATS.get(dtype) or f"Plain<{element(dtype)}>"


def rounded(text: str, dtype: torch.dtype) -> str:
    """Rounds the result of arithmetic done in `widened(dtype)`."""
    return f"round_{'bf16' if dtype == torch.bfloat16 else 'fp16'}({text})" if dtype in HALVES else text


def converted(text: str, source: torch.dtype, target: torch.dtype) -> str:
    if source == target:
        return text
    if target == torch.bool:
        return f"convert<i32>({text} != 0)"
    if source == torch.bool:
        return f"convert<{element(target)}>({text} & 1)"
    return rounded(
        text if widened(source) == widened(target) else f"convert<{element(target)}>({text})", target
    )


def splat(text: str, dtype: torch.dtype) -> str:
    """A vector of `dtype`, from a C++ number."""
    return rounded(f"splat<{element(dtype)}>({f'-({text} != 0)' if dtype == torch.bool else text})", dtype)


def render(primitive: Primitive, operands: Sequence[str]) -> str:
    dtype = primitive.computes_in

    def text(expression: Expression | None, is_nested: bool = False) -> str:
        match expression:
            case Operand(position):
                return operands[position]
            case Literal(value):
                return splat(repr(value).replace("inf", "__builtin_inf()"), dtype)
            case Call(F.AS_NUMBER, (operand,)):
                return converted(text(operand, True), torch.bool, dtype)
            case Call(function, (operand,)) if function in _PREFIXES:
                return f"({_PREFIXES[function]}{text(operand, True)})"
            case Call(function, (left, right)) if function in _COMPARISONS:
                return f"convert<i32>({text(left, True)} {_COMPARISONS[function]} {text(right, True)})"
            case Call(function, (left, right)) if function in _ARITHMETIC:
                both = f"{text(left, True)} {_ARITHMETIC[function]} {text(right, True)}"
                return f"({both})" if is_nested else both
            case Call(function, arguments):
                return f"{_name(function, dtype)}({', '.join(map(text, arguments))})"
        raise ValueError(f"{primitive.name} has no expression")

    return text(primitive.expression)


def _name(function: Function, dtype: torch.dtype) -> str:
    function = F.EXP if function == F.FAST_EXP else function
    is_call = function in TRANSCENDENTAL and not (function in _INLINE_IN_FLOAT32 and dtype == torch.float32)
    return LIBRARY_CALL * is_call + function.name.lower()
