"""Scalar expressions: what an op does to one element. Each folder of `codegen/` renders them.

An expression computes in one dtype, which its numeric operands and its literals have. That is float32 for a
half-precision op, whose roundings are explicit. Comparisons give booleans. Python's operators build
expressions, except `==` and `!=`, which compare their structure.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

import torch


class Function(enum.Enum):
    """Call a member to build an expression. Unless it says otherwise, it means what it does in C."""

    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    # Correctly rounded, as is SQRT.
    DIVIDE = enum.auto()
    NEGATE = enum.auto()
    FMA = enum.auto()
    ABS = enum.auto()
    # These two propagate NaN.
    MAXIMUM = enum.auto()
    MINIMUM = enum.auto()
    # C's and Python's division and remainder. An integer divisor is never 0 or -1.
    INTEGER_DIVIDE = enum.auto()
    FMOD = enum.auto()
    FLOOR_DIVIDE = enum.auto()
    REMAINDER = enum.auto()

    EQUAL = enum.auto()
    UNEQUAL = enum.auto()
    LESS = enum.auto()
    LESS_OR_EQUAL = enum.auto()
    GREATER = enum.auto()
    GREATER_OR_EQUAL = enum.auto()
    # Bitwise, on integers or booleans.
    AND = enum.auto()
    OR = enum.auto()
    XOR = enum.auto()
    INVERT = enum.auto()
    WHERE = enum.auto()
    # A boolean as 0 or 1.
    AS_NUMBER = enum.auto()

    ROUND_FP16 = enum.auto()
    ROUND_BF16 = enum.auto()
    FLOOR = enum.auto()
    CEIL = enum.auto()
    TRUNC = enum.auto()
    RINT = enum.auto()

    SQRT = enum.auto()
    RSQRT = enum.auto()
    POW = enum.auto()
    EXP = enum.auto()
    EXP2 = enum.auto()
    EXPM1 = enum.auto()
    LOG = enum.auto()
    LOG2 = enum.auto()
    LOG10 = enum.auto()
    LOG1P = enum.auto()
    SIN = enum.auto()
    COS = enum.auto()
    TAN = enum.auto()
    ASIN = enum.auto()
    ACOS = enum.auto()
    ATAN = enum.auto()
    SINH = enum.auto()
    COSH = enum.auto()
    TANH = enum.auto()
    ERF = enum.auto()
    ERFC = enum.auto()

    # These need only be good to about 22 bits, and COARSE_ERF to an absolute error of 5e-7.
    FAST_DIVIDE = enum.auto()
    FAST_EXP = enum.auto()
    COARSE_ERF = enum.auto()

    # On a GPU only. Of a position, the generator's seed and offset, the probability, and how many elements
    # each of how many threads takes at a time: whether ATen's dropout kernel keeps that element.
    DROPOUT_KEEPS = enum.auto()

    def __call__(self, *operands: Term) -> Call:
        return Call(self, tuple(each if isinstance(each, Expression) else Literal(each) for each in operands))


TRANSCENDENTAL = frozenset(
    Function[name]
    for name in """POW EXP EXP2 EXPM1 LOG LOG2 LOG10 LOG1P SIN COS TAN ASIN ACOS ATAN SINH COSH TANH ERF ERFC
    FAST_EXP COARSE_ERF""".split()
)


class Expression:
    def __add__(self, other: Term) -> Call:
        return Function.ADD(self, other)

    def __radd__(self, other: Term) -> Call:
        return Function.ADD(other, self)

    def __sub__(self, other: Term) -> Call:
        return Function.SUBTRACT(self, other)

    def __rsub__(self, other: Term) -> Call:
        return Function.SUBTRACT(other, self)

    def __mul__(self, other: Term) -> Call:
        return Function.MULTIPLY(self, other)

    def __rmul__(self, other: Term) -> Call:
        return Function.MULTIPLY(other, self)

    def __truediv__(self, other: Term) -> Call:
        return Function.DIVIDE(self, other)

    def __rtruediv__(self, other: Term) -> Call:
        return Function.DIVIDE(other, self)

    def __neg__(self) -> Call:
        return Function.NEGATE(self)

    def __lt__(self, other: Term) -> Call:
        return Function.LESS(self, other)

    def __le__(self, other: Term) -> Call:
        return Function.LESS_OR_EQUAL(self, other)

    def __gt__(self, other: Term) -> Call:
        return Function.GREATER(self, other)

    def __ge__(self, other: Term) -> Call:
        return Function.GREATER_OR_EQUAL(self, other)

    def __and__(self, other: Term) -> Call:
        return Function.AND(self, other)

    def __or__(self, other: Term) -> Call:
        return Function.OR(self, other)

    def __xor__(self, other: Term) -> Call:
        return Function.XOR(self, other)

    def __invert__(self) -> Call:
        return Function.INVERT(self)


Term = Expression | float


@dataclass(frozen=True)
class Operand(Expression):
    # Among the primitive's inputs and then its scalars.
    position: int


@dataclass(frozen=True)
class Literal(Expression):
    value: float


@dataclass(frozen=True)
class Call(Expression):
    function: Function
    operands: tuple[Expression, ...]


FIRST, SECOND, THIRD = map(Operand, range(3))

_ROUNDINGS = {torch.float16: Function.ROUND_FP16, torch.bfloat16: Function.ROUND_BF16}


def rounded(expression: Expression, dtype: torch.dtype) -> Expression:
    """Rounds to `dtype` the result of arithmetic on it."""
    return _ROUNDINGS[dtype](expression) if dtype in _ROUNDINGS else expression


def functions_in(expression: Expression) -> set[Function]:
    if isinstance(expression, Call):
        return {expression.function}.union(*map(functions_in, expression.operands))
    return set()
