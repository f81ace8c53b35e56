"""Ops that rearrange or repeat elements. They move no data, but change how the next kernel addresses it."""

from __future__ import annotations

import torch

from ..lowering.elementwise import FLOATS
from ..lowering.reasons import Reason
from ..lowering.strides import Strides
from ..lowering.symbols import Number, Scalar, Tensor
from ..lowering.table import lowering
from ..lowering.trace import Trace
from .algebra import Algebra, row_major_strides
from .copies import wrap_dim

aten = torch.ops.aten

# Each dimension of a roll doubles the loads of its kernel.
MAX_ROLLED_DIMS = 2


def _distinct_dims(trace: Trace, self: Tensor, dims: list[int]) -> list[int]:
    wrapped = [wrap_dim(trace, dim, self.rank) for dim in dims]
    trace.insist(0 < len(set(wrapped)) == len(wrapped), Reason.OPTION)
    return wrapped


@lowering("copy", aten.roll.default)
def roll(trace: Trace, self: Tensor, shifts: list[Number], dims: list[int]) -> None:
    trace.require_kernels(exact=True)
    trace.insist(len(shifts) == len(dims) <= MAX_ROLLED_DIMS, Reason.OPTION)
    # The CPU's result may be channels-last.
    if not trace.target.on_gpu:
        trace.require(self.is_contiguous() & ~self.suggests_channels_last(), reason=Reason.NOT_ROW_MAJOR)
    algebra, value = Algebra(trace), trace.value(self)
    for shift, dim in zip(shifts, _distinct_dims(trace, self, dims), strict=True):
        size = self.size(dim)
        trace.require(shift > 0 - size, shift < size, reason=Reason.NUMBER)
        moved = shift + (shift < 0) * size
        end = algebra.narrow(value, self.sizes, dim, size - moved, moved)
        value = trace.concat([end, algebra.narrow(value, self.sizes, dim, 0, size - moved)], dim)
    trace.give(value)


@lowering("copy", aten.flip.default)
def flip(trace: Trace, self: Tensor, dims: list[int]) -> None:
    trace.require_kernels(exact=True)
    trace.require(self.is_lazy(), reason=Reason.NO_GAIN)
    algebra, value = Algebra(trace), trace.value(self)
    for dim in _distinct_dims(trace, self, dims):
        backwards = algebra.add(algebra.neg(trace.arange(self.size(dim))), self.size(dim) - 1)
        value = trace.gather(value, dim, algebra.along(backwards, self.size(dim), dim, self.rank))
    trace.give(value, Strides.PRESERVED, self)


@lowering("copy", aten.repeat.default)
def repeat(trace: Trace, self: Tensor, repeats: list[Number]) -> None:
    trace.require_kernels(exact=True)
    trace.insist(len(repeats) >= self.rank, Reason.INVALID)
    trace.require(*(count > 0 for count in repeats), reason=Reason.NUMBER)
    own: list[Scalar] = [*[1] * (len(repeats) - self.rank), *self.sizes]
    sizes: list[Scalar] = []
    strides: list[Scalar] = []
    for count, size, stride in zip(repeats, own, row_major_strides(own), strict=True):
        sizes += [count, size]
        strides += [0, stride]
    tiles = trace.view(trace.value(self), sizes, strides)
    trace.give(trace.reshape(tiles, [count * size for count, size in zip(repeats, own, strict=True)]))


def _factors(
    trace: Trace, small: list[Number], large: list[Number], scales: dict[str, Number | None]
) -> list[Number]:
    """How often upsampling repeats each pixel. Eager's float32 index is exact for a power of two."""
    trace.require_kernels(exact=True)
    factors = [whole // part for part, whole in zip(small, large, strict=True)]
    for factor, part, whole, scale in zip(factors, small, large, scales.values(), strict=True):
        is_usual = (factor == 1) | (factor == 2) | (factor == 4) | (factor == 8)
        trace.require(is_usual, factor * part == whole, whole < 2**22, reason=Reason.UNEVEN_STEP)
        if scale is not None:
            trace.require(scale == factor, reason=Reason.UNEVEN_STEP)
    return factors


_NEAREST = [
    getattr(aten, f"{name}{rank}d")
    for name in ("upsample_nearest", "_upsample_nearest_exact")
    for rank in (1, 2, 3)
]


@lowering("copy", *(packet.default for packet in _NEAREST))
def upsample_nearest(trace: Trace, self: Tensor, output_size: list[Number], **scales: Number | None) -> None:
    trace.insist(self.rank - 2 == len(output_size) == len(scales), Reason.INVALID)
    trace.insist(self.dtype in FLOATS, Reason.DTYPE)
    trace.require(self.has_plain_format(), reason=Reason.FORMAT)
    own_strides = row_major_strides(self.sizes)
    sizes: list[Scalar] = [*self.sizes[:2]]
    strides = own_strides[:2]
    for size, stride, factor in zip(
        self.sizes[2:], own_strides[2:], _factors(trace, self.sizes[2:], output_size, scales), strict=True
    ):
        sizes += [size, factor]
        strides += [stride, 0]
    repeated = trace.view(trace.value(self), sizes, strides)
    trace.give(trace.reshape(repeated, [*self.sizes[:2], *output_size]), Strides.SUGGESTED, self)


@lowering("copy", *(getattr(aten, f"{packet.__name__}_backward").default for packet in _NEAREST))
def upsample_nearest_backward(
    trace: Trace,
    grad_output: Tensor,
    output_size: list[Number],
    input_size: list[Number],
    **scales: Number | None,
) -> None:
    trace.require_kernels()
    trace.insist(len(input_size) - 2 == len(output_size) == len(scales), Reason.INVALID)
    trace.insist(grad_output.dtype in FLOATS, Reason.DTYPE)
    trace.require_sizes(grad_output, [*input_size[:2], *output_size])
    trace.require(grad_output.has_plain_format(), reason=Reason.FORMAT)
    sizes = input_size[:2]
    for size, factor in zip(
        input_size[2:], _factors(trace, input_size[2:], output_size, scales), strict=True
    ):
        sizes += [size, factor]
    algebra = Algebra(trace)
    total = algebra.reduce("sum", trace.reshape(algebra.widen(grad_output), sizes), range(3, len(sizes), 2))
    total = algebra.cast(total, grad_output.dtype)
    trace.evaluate(total)
    trace.give(total, Strides.SUGGESTED if grad_output.rank == 4 else Strides.CONTIGUOUS, grad_output)


@lowering("copy", aten.tril.default, aten.triu.default)
def triangle(trace: Trace, self: Tensor, diagonal: Number | int) -> None:
    trace.require_kernels(exact=True)
    trace.insist(self.rank >= 2, Reason.INVALID)
    trace.require(self.is_lazy(), reason=Reason.NO_GAIN)
    trace.require(trace.number(diagonal) > -(2**31), trace.number(diagonal) < 2**31, reason=Reason.NUMBER)
    algebra = Algebra(trace)
    rows = algebra.along(trace.arange(self.size(-2)), self.size(-2), 0, 2)
    is_kept = algebra.apply(
        aten.le.Tensor if trace.op is aten.tril.default else aten.ge.Tensor,
        trace.arange(self.size(-1)),
        algebra.add(rows, diagonal),
    )
    trace.give(algebra.where(is_kept, trace.value(self), 0))
