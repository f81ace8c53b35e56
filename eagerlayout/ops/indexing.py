"""Gathers, which become part of a kernel's addressing, and scatters, which end the kernel of their source."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ..lowering.reasons import Reason
from ..lowering.strides import Strides
from ..lowering.symbols import Number, Scalar, Tensor, Value
from ..lowering.table import lowering
from ..lowering.trace import Trace
from .algebra import Algebra, row_major_strides
from .copies import wrap_dim

aten = torch.ops.aten

# On a GPU, checking the indices takes two launches. That pays if the op saves a pass over this many elements.
MIN_ELEMENTS = 1 << 19
# The check also reads every index, so each should serve this many elements.
MIN_ELEMENTS_PER_INDEX = 4


def in_range(
    trace: Trace,
    index: Tensor,
    value: Value,
    size: Number,
    *,
    wraps: bool = False,
    ignored: Number | None = None,
) -> tuple[Value, Value | None]:
    """The indices in `value`, which are `index`'s, made safe for a gather, and on a GPU their validity.

    On the CPU, an invalid index leaves the op to eager, which raises the error.
    """
    trace.insist(index.dtype in (torch.int32, torch.int64), Reason.DTYPE)
    algebra, low = Algebra(trace), 0 - size if wraps else trace.number(0)
    value, valid = algebra.cast(value, torch.int64), None
    if trace.target.on_gpu:
        below, above = algebra.apply(aten.lt.Scalar, value, low), algebra.apply(aten.ge.Scalar, value, size)
        outside = algebra.apply(aten.logical_or.default, below, above)
        if ignored is not None:
            outside = algebra.mul(outside, algebra.apply(aten.ne.Scalar, value, ignored))
        valid = algebra.apply(aten.logical_not.default, algebra.reduce("sum", outside, range(value.rank)))
    else:
        trace.require(index.is_in_range(low, size, 0 if ignored is None else ignored), reason=Reason.INVALID)
    if wraps:
        value = algebra.where(algebra.apply(aten.lt.Scalar, value, 0), algebra.add(value, size), value)
    return algebra.apply(aten.clamp.default, value, 0, size - 1), valid


def _checked(trace: Trace, index: Tensor, value: Value, size: Number, *, wraps: bool = False) -> Value:
    safe, valid = in_range(trace, index, value, size, wraps=wraps)
    if valid:
        trace.assert_on_device(valid, "an index is out of range")
    return safe


def _require_gain(trace: Trace, table: Tensor, results: Scalar, indices: Scalar) -> None:
    trace.require_kernels(exact=True)
    trace.insist(table.rank > 0, Reason.RANK)
    if not trace.target.settings.force:
        least = MIN_ELEMENTS if trace.target.on_gpu else 0
        saves_table = table.is_pending() & (table.numel >= least)
        saves_result = (trace.number(results) >= least) & (
            trace.number(results) >= MIN_ELEMENTS_PER_INDEX * indices
        )
        trace.require(saves_table | saves_result, reason=Reason.TOO_SMALL)


def _select(
    trace: Trace, table: Value, sizes: Sequence[Scalar], dim: int, index: Value, index_sizes: Sequence[Scalar]
) -> Value:
    """Replaces one of the table's dimensions by those of the index."""
    flat = Algebra(trace).along(index, math.prod(index_sizes), dim, len(sizes))
    return trace.reshape(trace.gather(table, dim, flat), [*sizes[:dim], *index_sizes, *sizes[dim + 1 :]])


def _vector(trace: Trace, index: Tensor) -> Value:
    trace.insist(index.rank <= 1, Reason.INVALID)
    return trace.reshape(trace.value(index), [index.numel])


def _distinct(trace: Trace, index: Tensor, dim: int) -> tuple[Value, Scalar]:
    """The index without its expanded dimensions, other than `dim`, and the number of its elements."""
    sizes = [
        size if each == dim else (stride == 0).choose(1, size)
        for each, (size, stride) in enumerate(zip(index.sizes, index.strides, strict=True))
    ]
    return trace.view(trace.value(index), sizes, row_major_strides(index.sizes)), math.prod(sizes)


def _with(sizes: Sequence[Number], dim: int, size: Number) -> list[Number]:
    return [*sizes[:dim], size, *sizes[dim + 1 :]]


@lowering("indexing", aten.embedding.default)
def embedding(trace: Trace, weight: Tensor, indices: Tensor, **_for_backward: object) -> None:
    trace.insist(weight.rank == 2 and indices.rank > 0, Reason.RANK)
    _require_gain(trace, weight, indices.numel * weight.size(1), indices.numel)
    index = _checked(trace, indices, trace.value(indices), weight.size(0))
    trace.give(_select(trace, trace.value(weight), weight.sizes, 0, index, indices.sizes))


@lowering("indexing", aten.index_select.default)
def index_select(trace: Trace, self: Tensor, dim: int, index: Tensor) -> None:
    dim = wrap_dim(trace, dim, self.rank)
    _require_gain(trace, self, self.numel // self.size(dim) * index.numel, index.numel)
    safe = _checked(trace, index, _vector(trace, index), self.size(dim))
    trace.give(trace.gather(trace.value(self), dim, Algebra(trace).along(safe, index.numel, dim, self.rank)))


@lowering("indexing", aten.gather.default)
def gather(trace: Trace, self: Tensor, dim: int, index: Tensor, sparse_grad: bool) -> None:
    dim = wrap_dim(trace, dim, self.rank)
    trace.insist(index.rank == self.rank and index.dtype == torch.int64, Reason.SHAPES)
    trace.require_sizes(index, _with(self.sizes, dim, index.size(dim)))
    distinct, count = _distinct(trace, index, dim)
    _require_gain(trace, self, index.numel, count)
    trace.give(trace.gather(trace.value(self), dim, _checked(trace, index, distinct, self.size(dim))))


@lowering("indexing", aten.index.Tensor)
def index(trace: Trace, self: Tensor, indices: list[Tensor | None]) -> None:
    given = {dim: each for dim, each in enumerate(indices) if each is not None}
    trace.insist(bool(given) and len(indices) <= self.rank, Reason.INVALID)
    start, stop = min(given), max(given) + 1
    trace.insist(len(given) == stop - start, Reason.SCATTERED_INDICES)
    first, *rest = tensors = list(given.values())
    trace.insist(all(each.rank > 0 for each in tensors), Reason.RANK)
    trace.require(first.broadcasts_with(rest), reason=Reason.SHAPES)
    # The result's strides follow those of the arguments.
    for each in (self, *tensors):
        matches = (
            own == usual for own, usual in zip(each.strides, row_major_strides(each.sizes), strict=True)
        )
        trace.require(*matches, reason=Reason.NOT_ROW_MAJOR)
    shape: list[Scalar] = [1] * max(each.rank for each in tensors)
    for each in tensors:
        for dim, size in enumerate(each.sizes, len(shape) - each.rank):
            shape[dim] = (size == 1).choose(shape[dim], size)
    count, merged = math.prod(shape), math.prod(self.sizes[start:stop])
    _require_gain(trace, self, self.numel // merged * count, sum((each.numel for each in rest), first.numel))
    algebra, position = Algebra(trace), None
    for dim, each in given.items():
        safe = _checked(trace, each, trace.value(each), self.size(dim), wraps=True)
        position = safe if position is None else algebra.add(algebra.mul(position, self.size(dim)), safe)
    assert position is not None
    sizes = [*self.sizes[:start], merged, *self.sizes[stop:]]
    table = trace.reshape(trace.value(self), sizes) if rest else trace.value(self)
    trace.give(_select(trace, table, sizes, start, position, shape))


def _scatter(
    trace: Trace, self: Tensor, dim: int, index: Value, source: Tensor, factor: Number | None = None
) -> None:
    """Eager's kernels for these also add atomically, in no fixed order."""
    trace.insist(trace.target.on_gpu, Reason.GPU_ONLY)
    trace.require_kernels()
    trace.insist(self.dtype == source.dtype and self.dtype in (torch.float32, torch.float64), Reason.DTYPE)
    trace.require(~trace.is_deterministic(), reason=Reason.DETERMINISTIC)
    trace.require_sizes(source, _with(self.sizes, dim, source.size(dim)))
    trace.require(self.is_dense(), reason=Reason.STRIDED_WRITE)
    if not trace.target.settings.force:
        trace.require(source.numel >= MIN_ELEMENTS, reason=Reason.TOO_SMALL)
    added = trace.value(source)
    if factor is not None and factor != 1:
        added = Algebra(trace).mul(added, factor)
    if trace.op._schema.is_mutable:
        trace.require(self.is_disjoint_from(source), reason=Reason.OVERLAP)
        trace.give_back(self)
    else:
        trace.give(trace.value(self), Strides.CONTIGUOUS)
    trace.scatter_into_result(dim, index, added)


@lowering("indexing", aten.index_add.default, aten.index_add_.default)
def index_add(trace: Trace, self: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Number) -> None:
    dim = wrap_dim(trace, dim, self.rank)
    trace.insist(source.rank == self.rank, Reason.SHAPES)
    trace.require(index.numel == source.size(dim), reason=Reason.SHAPES)
    safe = _checked(trace, index, _vector(trace, index), self.size(dim))
    _scatter(trace, self, dim, Algebra(trace).along(safe, index.numel, dim, self.rank), source, alpha)


@lowering("indexing", aten.scatter_add.default, aten.scatter_add_.default)
def scatter_add(trace: Trace, self: Tensor, dim: int, index: Tensor, src: Tensor) -> None:
    dim = wrap_dim(trace, dim, self.rank)
    trace.insist(src.rank == self.rank and index.dtype == torch.int64, Reason.SHAPES)
    trace.require_sizes(index, src.sizes)
    _scatter(trace, self, dim, _checked(trace, index, _distinct(trace, index, dim)[0], self.size(dim)), src)
