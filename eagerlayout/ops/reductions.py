"""Sums, means, extremes, variances and vector norms."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ..ir.program import HALVES, widened
from ..lowering.elementwise import FLOATS
from ..lowering.reasons import Reason
from ..lowering.symbols import Number, Tensor, Value
from ..lowering.table import lowering
from ..lowering.trace import Trace
from .algebra import Algebra
from .copies import wrap_dim

aten = torch.ops.aten


def _dims(trace: Trace, tensor: Tensor, dim: Sequence[int] | None) -> list[int]:
    trace.require_kernels()
    trace.insist(tensor.rank > 0, Reason.RANK)
    dims = sorted({wrap_dim(trace, each, tensor.rank) for each in dim}) if dim else list(range(tensor.rank))
    trace.insist(not dim or len(dims) == len(dim), Reason.INVALID)
    return dims


def _give(trace: Trace, tensor: Tensor, dims: Sequence[int], *results: Value) -> None:
    """Returns the results. Two kinds of reduction stay pending, and any other is computed now.

    A reduction over the innermost dimensions can fuse with its users. A sum over the outermost can join a
    kernel that reads the same input. Any other would only keep its input alive.
    """
    of_each_row = dims[0] > 0 and len(dims) == tensor.rank - dims[0]
    of_rows = trace.op is aten.sum.dim_IntList and dims[0] == 0 and len(dims) < tensor.rank
    if not of_each_row and not of_rows:
        trace.evaluate(*results)
    for result in results:
        trace.give(result)


@lowering("reduction", aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim)
def sum_or_mean(
    trace: Trace, self: Tensor, dtype: torch.dtype | None, dim: list[int] | None = None, keepdim: bool = False
) -> None:
    kind, dims = trace.op._opname, _dims(trace, self, dim)
    if self.dtype in FLOATS:
        trace.insist(dtype in (None, self.dtype, widened(self.dtype)), Reason.DTYPE)
    else:
        trace.insist(kind == "sum" and dtype in (None, torch.int64), Reason.DTYPE)
    algebra = Algebra(trace)
    value = algebra.cast(trace.value(self), dtype or self.dtype)
    _give(trace, self, dims, algebra.reduce(kind, value, dims, keep=keepdim))


@lowering("reduction", aten.amax.default, aten.amin.default, aten.max.default, aten.min.default)
def extreme(trace: Trace, self: Tensor, dim: list[int] | None = None, keepdim: bool = False) -> None:
    dims = _dims(trace, self, dim)
    trace.insist(self.dtype in FLOATS | {torch.int32, torch.int64}, Reason.DTYPE)
    kind = trace.op._opname.removeprefix("a")
    _give(trace, self, dims, Algebra(trace).reduce(kind, trace.value(self), dims, keep=keepdim))


@lowering(
    "reduction", aten.var.correction, aten.std.correction, aten.var_mean.correction, aten.std_mean.correction
)
def variance(
    trace: Trace, self: Tensor, dim: list[int] | None, correction: Number | None, keepdim: bool
) -> None:
    name, dims = trace.op._opname, _dims(trace, self, dim)
    trace.insist(self.dtype in FLOATS, Reason.DTYPE)
    lost = 1 if correction is None else correction
    # Eager warns when no degree of freedom is left.
    trace.require(trace.number(math.prod(self.size(each) for each in dims)) > lost, reason=Reason.TOO_FEW)
    algebra = Algebra(trace)
    value = algebra.widen(self) if self.dtype in HALVES else trace.value(self)
    results = [algebra.reduce("var", value, dims, keep=keepdim, correction=lost)]
    if name.startswith("std"):
        results[0] = algebra.apply(aten.sqrt.default, results[0])
    if name.endswith("mean"):
        results.append(algebra.reduce("welford_mean", value, dims, keep=keepdim))
    _give(trace, self, dims, *(algebra.cast(result, self.dtype) for result in results))


def norm_of(
    trace: Trace, self: Tensor, ord: Number, dims: Sequence[int], keep: bool, dtype: torch.dtype | None
) -> Value:
    trace.insist(self.dtype in FLOATS and dtype in (None, self.dtype, widened(self.dtype)), Reason.DTYPE)
    algebra = Algebra(trace)
    x = algebra.widen(self)
    # The norm of one element is its absolute value in eager, even if its square overflows.
    if (ord == 2) & (trace.number(math.prod(self.size(each) for each in dims)) > 1):
        norm = algebra.apply(aten.sqrt.default, algebra.reduce("sum", algebra.mul(x, x), dims, keep=keep))
    else:
        trace.require((ord == 1) | (ord == 2) | (ord == math.inf), reason=Reason.OPTION)
        norm = algebra.reduce(
            "sum" if ord == 1 else "max", algebra.apply(aten.abs.default, x), dims, keep=keep
        )
    return algebra.cast(norm, dtype or self.dtype)


@lowering("reduction", aten.linalg_vector_norm.default)
def vector_norm(
    trace: Trace, self: Tensor, ord: Number, dim: list[int] | None, keepdim: bool, dtype: torch.dtype | None
) -> None:
    dims = _dims(trace, self, dim)
    _give(trace, self, dims, norm_of(trace, self, ord, dims, keepdim, dtype))


@lowering("reduction", aten.logsumexp.default)
def logsumexp(trace: Trace, self: Tensor, dim: list[int], keepdim: bool) -> None:
    trace.insist(bool(dim), Reason.OPTION)
    dims = _dims(trace, self, dim)
    trace.insist(self.dtype in FLOATS, Reason.DTYPE)
    algebra = Algebra(trace)
    x = algebra.widen(self)
    peak = algebra.reduce("max", x, dims, keep=True)
    is_finite = algebra.apply(aten.ne.Scalar, algebra.apply(aten.abs.default, peak), trace.number(math.inf))
    shift = algebra.where(is_finite, peak, 0)
    total = algebra.reduce("sum", algebra.apply(aten.exp.default, algebra.sub(x, shift)), dims, keep=True)
    result = algebra.cast(algebra.add(algebra.apply(aten.log.default, total), shift), self.dtype)
    if not keepdim:
        result = trace.reshape(result, [size for each, size in enumerate(self.sizes) if each not in dims])
    _give(trace, self, dims, result)
