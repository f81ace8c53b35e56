"""The pointwise ops and reductions as functions on values, for lowerings to write formulas with."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from ..ir.program import Primitive, widened
from ..ir.scalar import FIRST, SECOND, THIRD, Function
from ..lowering import elementwise
from ..lowering.primitives import Replay, Role, Source
from ..lowering.symbols import Scalar, Tensor, Value
from ..lowering.trace import Trace
from . import pointwise  # noqa: F401  # Enters the rows that `elementwise.apply` looks up.

aten = torch.ops.aten

Operand = Value | Scalar


def reduction(
    kind: str, source: torch.dtype, dtype: torch.dtype, dims: Sequence[int], keep: bool
) -> tuple[Primitive, Replay]:
    """A "sum", "mean", "max", "min", "var" or "welford_mean" of `source` values.

    A variance takes a correction. A Welford mean is `var_mean`'s: unlike a sum over a count, it is exact for
    constant data and does not overflow.
    """
    first: list[tuple[Source, int, object]] = [(Source.INPUT, 0, None), (Source.FIXED, 0, tuple(dims))]
    keepdim = (Source.FIXED, 0, keep)
    if kind == "var":
        # On the CPU, `var` of a whole tensor subtracts a rounded mean instead of using Welford's update.
        replay = Replay(aten.var_mean.correction, (*first, (Source.SCALAR, 0, None), keepdim))
    elif kind == "welford_mean":
        replay = Replay(aten.var_mean.correction, (*first, (Source.FIXED, 0, 0), keepdim), result=1)
    elif kind in ("max", "min"):
        replay = Replay(getattr(aten, f"a{kind}").default, (*first, keepdim), role=Role.EXTREME)
    else:
        op = aten.sum.dim_IntList if kind == "sum" else aten.mean.dim
        role = Role.FLOAT_TOTAL if (kind, widened(dtype)) == ("sum", torch.float32) else Role.OTHER
        replay = Replay(
            op, (*first, keepdim, (Source.FIXED, 0, None if dtype == source else dtype)), role=role
        )
    return Primitive(kind, None, (dtype,), (widened(dtype),) if kind == "var" else (), dtype), replay


def row_major_strides(sizes: Sequence[Scalar]) -> list[Scalar]:
    return [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]


class Algebra:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    def apply(self, op: torch._ops.OpOverload, *operands: object, **options: object) -> Value:
        return elementwise.apply(self.trace, op, *operands, **options)

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        return elementwise.cast(self.trace, value, dtype)

    def widen(self, tensor: Tensor, *, weight: bool = False) -> Value:
        return self.cast(self.trace.value(tensor, weight=weight), widened(tensor.dtype))

    def parameter(self, tensor: Tensor | None, *, weight: bool = False) -> Value | None:
        return self.widen(tensor, weight=weight) if tensor else None

    def add(self, a: Value, b: Operand) -> Value:
        return self.apply(aten.add.Tensor, a, b)

    def sub(self, a: Value, b: Operand) -> Value:
        return self.apply(aten.sub.Tensor, a, b)

    def mul(self, a: Value, *factors: Operand | None) -> Value:
        """Factors of None, such as an absent weight, are left out."""
        for factor in factors:
            a = a if factor is None else self.apply(aten.mul.Tensor, a, factor)
        return a

    def mul_add(self, a: Value, b: Value | None, c: Value | None) -> Value:
        """a * b + c, of which b and c may be absent."""
        if c is None:
            return self.mul(a, b)
        return self.add(a, c) if b is None else self.apply(aten.addcmul.default, c, a, b)

    def neg(self, a: Value) -> Value:
        return self.apply(aten.neg.default, a)

    def exp_of_negative(self, a: Value) -> Value:
        """For `a <= 0`, where the fast instruction's error stays below float32's rounding of 1."""
        if a.dtype != torch.float32:
            return self.apply(aten.exp.default, a)
        replay = Replay(aten.exp.default, ((Source.INPUT, 0, None),), aten.exp_.default)
        primitive = Primitive("exp", Function.FAST_EXP(FIRST), (a.dtype,), (), a.dtype)
        return self.trace.apply(primitive, replay, [a], [])

    def rsqrt(self, a: Value) -> Value:
        return self.apply(aten.rsqrt.default, a)

    def where(self, condition: Value, a: Value, b: Value | float) -> Value:
        """The result has the dtype of `a`, with no type promotion."""
        otherwise = b if isinstance(b, Value) else self.trace.constant(b, [], a.dtype)
        expression = Function.WHERE(FIRST, SECOND, THIRD)
        primitive = Primitive("where", expression, (torch.bool, a.dtype, a.dtype), (), a.dtype)
        replay = Replay(aten.where.self, tuple((Source.INPUT, position, None) for position in range(3)))
        return self.trace.apply(primitive, replay, [condition, a, otherwise], [])

    def narrow(self, value: Value, sizes: Sequence[Scalar], dim: int, start: Scalar, length: Scalar) -> Value:
        strides = row_major_strides(sizes)
        return self.trace.view(
            value, [*sizes[:dim], length, *sizes[dim + 1 :]], strides, strides[dim] * start
        )

    def along(self, vector: Value, size: Scalar, dim: int, rank: int) -> Value:
        """Shapes a vector to broadcast along one dimension."""
        return self.trace.reshape(vector, [size if each == dim else 1 for each in range(rank)])

    def reduce(
        self, kind: str, value: Value, dims: Sequence[int], *, keep: bool = False, correction: Scalar = 0
    ) -> Value:
        whole = kind == "sum" and not value.dtype.is_floating_point
        primitive, replay = reduction(kind, value.dtype, torch.int64 if whole else value.dtype, dims, keep)
        return self.trace.reduce(primitive, replay, value, dims, keep, [correction] if kind == "var" else [])

    def moments(self, value: Value, dims: Sequence[int], *, keep: bool = False) -> tuple[Value, Value]:
        """The mean and the biased variance, which a kernel finds together."""

        def moment(kind: str, *correction: Scalar) -> Value:
            primitive, replay = reduction(kind, value.dtype, value.dtype, dims, keep)
            return self.trace.reduce(
                primitive, replace(replay, role=Role.MOMENT), value, dims, keep, correction
            )

        return moment("welford_mean"), moment("var", 0)

    def expand(self, value: Value, own_sizes: Sequence[Scalar], sizes: Sequence[Scalar]) -> Value:
        strides: list[Scalar] = []
        stride: Scalar = 1
        for size in reversed(own_sizes):
            strides.insert(0, stride * (self.trace.number(size) != 1))
            stride = stride * size
        return self.trace.view(value, sizes, [0] * (len(sizes) - len(own_sizes)) + strides)

    def pad(
        self, value: Value, sizes: Sequence[Scalar], dim: int, before: Scalar, after: Scalar, fill: Scalar
    ) -> Value:
        first, last = (
            self.trace.constant(fill, [*sizes[:dim], size, *sizes[dim + 1 :]], value.dtype)
            for size in (before, after)
        )
        return self.trace.concat([first, value, last], dim)
