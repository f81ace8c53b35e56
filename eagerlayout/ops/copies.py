"""Casts, copies, fills, joins and paddings: ops that move values without arithmetic."""

from __future__ import annotations

import functools
import operator

import torch

from ..lowering.elementwise import cast, require_gain, require_representable, write
from ..lowering.reasons import Reason
from ..lowering.strides import Strides
from ..lowering.symbols import Number, Scalar, Tensor, Value
from ..lowering.table import lowering
from ..lowering.trace import Trace
from .algebra import Algebra

aten = torch.ops.aten

# kMaxSelectedPieces in csrc/fusion/kernel_graph.h. With more, each piece has a launch, or a row of a table,
# of its own. That pays if they have this many elements on average.
MAX_SELECTED_PIECES = 4
MIN_PIECE_ELEMENTS = 1 << 15

_CHANNELS_LAST_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


def wrap_dim(trace: Trace, dim: int, rank: int) -> int:
    trace.insist(-rank <= dim < rank, Reason.INVALID)
    return dim % rank


@lowering("copy", aten.clone.default, aten._to_copy.default)
def copy(
    trace: Trace,
    self: Tensor,
    memory_format: torch.memory_format | None,
    dtype: torch.dtype | None = None,
    layout: int | None = None,
    device: str | None = None,
    pin_memory: bool | None = None,
    non_blocking: bool = False,
) -> None:
    trace.insist(device != "other", Reason.DEVICES)
    trace.insist(not layout and not pin_memory, Reason.OPTION)
    require_gain(trace, [self])
    strides = Strides.CONTIGUOUS if memory_format == torch.contiguous_format else Strides.PRESERVED
    if memory_format in _CHANNELS_LAST_RANKS:
        trace.insist(self.rank == _CHANNELS_LAST_RANKS[memory_format], Reason.INVALID)
        strides = Strides.CHANNELS_LAST
    trace.give(cast(trace, trace.value(self), dtype or self.dtype), strides, self)


@lowering("copy", aten.copy_.default)
def copy_into(trace: Trace, self: Tensor, src: Tensor, non_blocking: bool) -> None:
    def source() -> Value:
        if src.rank == self.rank and src.numel == self.numel:
            return trace.value(src)
        return Algebra(trace).expand(trace.value(src), src.sizes, self.sizes)

    trace.require(self.is_disjoint_from(src), reason=Reason.OVERLAP)
    write(trace, self, [src], source)


@lowering("copy", aten.fill_.Scalar, aten.zero_.default)
def fill(trace: Trace, self: Tensor, value: Scalar = 0) -> None:
    require_representable(trace, trace.number(value), self.dtype)
    write(trace, self, [], lambda: trace.constant(value, self.sizes, self.dtype))


def _require_pieces(trace: Trace, tensors: list[Tensor]) -> None:
    trace.insist(bool(tensors), Reason.INVALID)
    trace.require_kernels(exact=True)
    # Many pieces are each stored before they are joined, so a cast would add a pass.
    same_dtype = all(tensor.dtype == tensors[0].dtype for tensor in tensors)
    trace.insist(same_dtype or len(tensors) <= MAX_SELECTED_PIECES, Reason.DTYPE)
    trace.require_any((tensor.is_lazy() for tensor in tensors), Reason.NO_GAIN)
    if len(tensors) > MAX_SELECTED_PIECES and not trace.target.settings.force:
        elements = sum((tensor.numel for tensor in tensors[1:]), tensors[0].numel)
        trace.require(elements >= MIN_PIECE_ELEMENTS * len(tensors), reason=Reason.TOO_SMALL)


def _promoted(trace: Trace, tensors: list[Tensor]) -> list[Value]:
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    return [cast(trace, trace.value(tensor), dtype) for tensor in tensors]


@lowering("copy", aten.stack.default)
def stack(trace: Trace, tensors: list[Tensor], dim: int) -> None:
    _require_pieces(trace, tensors)
    first = tensors[0]
    dim = wrap_dim(trace, dim, first.rank + 1)
    for tensor in tensors:
        trace.require_sizes(tensor, first.sizes)
    # Eager joins the inputs themselves, or for a new last dimension their unsqueezed views. Its result is
    # channels-last if they all suggest that, which such a view can only with one channel.
    if dim < first.rank and first.rank in (4, 5):
        trace.require_any((~tensor.suggests_channels_last() for tensor in tensors), Reason.NOT_ROW_MAJOR)
    elif dim == first.rank and first.rank in (3, 4):
        trace.require(first.size(1) > 1, reason=Reason.FORMAT)
    sizes: list[Scalar] = [*first.sizes[:dim], 1, *first.sizes[dim:]]
    trace.give(trace.concat([trace.reshape(piece, sizes) for piece in _promoted(trace, tensors)], dim))


@lowering("copy", aten.cat.default)
def cat(trace: Trace, tensors: list[Tensor], dim: int) -> None:
    _require_pieces(trace, tensors)
    first = tensors[0]
    dim = wrap_dim(trace, dim, first.rank)
    for tensor in tensors:
        trace.insist(tensor.rank == first.rank, Reason.SHAPES)
        trace.require_sizes(tensor, [*first.sizes[:dim], tensor.size(dim), *first.sizes[dim + 1 :]])
    trace.give(trace.concat(_promoted(trace, tensors), dim), Strides.SUGGESTED, *tensors)


def _crop(trace: Trace, self: Tensor, pad: list[Number]) -> None:
    """A padding's backward pass. Eager clones a slice, whose strides are row-major if no size is 1."""
    trace.require(*(amount <= 0 for amount in pad), reason=Reason.CROPS)
    trace.require(self.is_contiguous(), self.is_lazy(), reason=Reason.CROPS)
    value, sizes = trace.value(self), self.sizes
    for dim, before, after in zip(reversed(range(self.rank)), pad[::2], pad[1::2], strict=False):
        value = Algebra(trace).narrow(value, sizes, dim, 0 - before, sizes[dim] + before + after)
        sizes[dim] += before + after
    trace.require(*(size > 1 for size in sizes), reason=Reason.CROPS)
    trace.give(value)


@lowering("copy", aten.constant_pad_nd.default)
def constant_pad(trace: Trace, self: Tensor, pad: list[Number], value: Number) -> None:
    trace.require_kernels(exact=True)
    trace.insist(len(pad) % 2 == 0 and 0 < len(pad) <= 2 * self.rank, Reason.INVALID)
    if functools.reduce(operator.or_, (amount < 0 for amount in pad)):
        return _crop(trace, self, pad)
    if sum(pad[1:], pad[0]) == 0:
        trace.give(trace.value(self), Strides.PRESERVED, self)
        return
    if self.dtype.is_floating_point or value.type is not float:
        require_representable(trace, value, self.dtype)
    else:
        trace.require(value == 0, reason=Reason.INTEGER_FILL)
    padded, sizes = trace.value(self), self.sizes
    for dim, before, after in zip(reversed(range(self.rank)), pad[::2], pad[1::2], strict=False):
        padded = Algebra(trace).pad(padded, sizes, dim, before, after, value)
        sizes[dim] += before + after
    trace.give(padded, Strides.SUGGESTED, self)


@lowering("copy", aten.channel_shuffle.default)
def channel_shuffle(trace: Trace, self: Tensor, groups: Number) -> None:
    trace.require_kernels(exact=True)
    trace.insist(self.rank >= 3, Reason.INVALID)
    trace.require(self.is_hidden(), reason=Reason.NOT_HIDDEN)
    # With nothing to shuffle, eager may return its input.
    trace.require(groups > 1, groups < self.size(1), reason=Reason.NUMBER)
    batch, channels, *rest = self.sizes
    width, area = channels // groups, self.numel // (batch * channels)
    trace.require(width * groups == channels, reason=Reason.INVALID)
    trace.require(self.is_contiguous(), reason=Reason.STRIDES)
    trace.require(~self.suggests_channels_last(), reason=Reason.FORMAT)
    sizes = [batch, width, groups, area]
    transposed = trace.view(trace.value(self), sizes, [channels * area, area, width * area, 1])
    trace.give(trace.reshape(transposed, [batch, channels, *rest]))


def _clamped_index(index: Number, size: Number) -> Number:
    index += (index < 0) * size
    return (index < 0).choose(0, (index > size).choose(size, index))


@lowering("copy", aten.slice_backward.default)
def slice_backward(
    trace: Trace,
    grad_output: Tensor,
    input_sizes: list[Number],
    dim: int,
    start: Number,
    end: Number,
    step: Number,
) -> None:
    trace.require_kernels(exact=True)
    dim = wrap_dim(trace, dim, len(input_sizes))
    start, end = (_clamped_index(index, input_sizes[dim]) for index in (start, end))
    size, before, after, algebra = input_sizes[dim], input_sizes[:dim], input_sizes[dim + 1 :], Algebra(trace)
    if step == 1:
        trace.require_sizes(grad_output, [*before, end - start, *after])
        trace.give(algebra.pad(trace.value(grad_output), input_sizes, dim, start, size - end, 0))
        return
    # Every step-th element from end to end: each becomes a run of `step`, the rest of which is zero.
    count = size // step
    trace.require(start < step, end == size, count * step == size, reason=Reason.UNEVEN_STEP)
    trace.require_sizes(grad_output, [*before, count, *after])
    sizes: list[Scalar] = [*before, count, 1, *after]
    runs = algebra.pad(
        trace.reshape(trace.value(grad_output), sizes), sizes, dim + 1, start, step - start - 1, 0
    )
    trace.give(trace.reshape(runs, input_sizes))


@lowering("copy", aten.select_backward.default)
def select_backward(
    trace: Trace, grad_output: Tensor, input_sizes: list[Number], dim: int, index: Number
) -> None:
    trace.require_kernels(exact=True)
    dim = wrap_dim(trace, dim, len(input_sizes))
    size = input_sizes[dim]
    index += (index < 0) * size
    trace.require(index >= 0, index < size, reason=Reason.INVALID)
    trace.require_sizes(grad_output, input_sizes[:dim] + input_sizes[dim + 1 :])
    piece = trace.reshape(trace.value(grad_output), [*input_sizes[:dim], 1, *input_sizes[dim + 1 :]])
    trace.give(Algebra(trace).pad(piece, input_sizes, dim, index, size - index - 1, 0))
