"""Bilinear upsampling. Both passes are gathers, so the backward pass needs no atomic additions."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ..lowering.elementwise import FLOATS
from ..lowering.reasons import Reason
from ..lowering.strides import Strides
from ..lowering.symbols import Number, Scalar, Tensor, Value
from ..lowering.table import lowering
from ..lowering.trace import Trace
from .algebra import Algebra

aten = torch.ops.aten

# An estimate of the upsampled image's size below which the host pays more for fusing than the GPU saves.
MIN_ELEMENTS = 1 << 23
# Float32 coordinates up to this are good to a small fraction of a pixel.
MAX_SIZE = 1 << 14


@dataclass(frozen=True)
class _Axis:
    """One dimension of the image. Its coordinates are computed in float32, as in ATen."""

    math: Algebra
    dim: int
    small: Number
    large: Number
    # From one pixel of the large image to the next, in pixels of the small one.
    step: Number
    align_corners: bool

    def neighbours(self, positions: Value) -> list[tuple[Value, Value]]:
        """For pixels of the large image: the two that each lies between in the small one, with weights."""
        math = self.math
        source = math.cast(positions, torch.float32)
        if self.align_corners:
            source = math.mul(source, self.step)
        else:
            step, half = (math.trace.constant(each, [], torch.float32) for each in (self.step, -0.5))
            source = math.apply(aten.clamp_min.default, math.mul_add(math.add(source, 0.5), step, half), 0)
        whole = math.apply(aten.floor.default, source)
        fraction = math.sub(source, whole)
        before = math.cast(whole, torch.int32)
        return [
            (math.apply(aten.clamp_max.default, index, self.small - 1), weight)
            for index, weight in ((before, math.add(math.neg(fraction), 1)), (math.add(before, 1), fraction))
        ]

    def stretch(self, image: Value) -> Value:
        math = self.math
        positions = math.along(math.cast(math.trace.arange(self.large), torch.int32), self.large, self.dim, 4)
        (before, near), (after, far) = (
            (math.trace.gather(image, self.dim, math.cast(index, torch.int64)), weight)
            for index, weight in self.neighbours(positions)
        )
        return math.mul_add(before, near, math.mul(after, far))

    def shrink(self, grad: Value, sizes: list[Scalar]) -> Value:
        """Each pixel of the small image sums over a window that holds every large pixel made from it."""
        math, trace = self.math, self.math.trace
        # With a scale of s, those span 2 s pixels. For the second small pixel they span 2.5 s, since large
        # pixels at the border take it with a weight of 0. And s is at most large / (small - 1).
        length = 5 * self.large // (2 * (self.small - 1)) + 2
        own = trace.reshape(math.cast(trace.arange(self.small), torch.int32), [self.small, 1])
        # The window starts over the small pixel before. A quarter of a pixel allows for rounding.
        centre = 0 if self.align_corners else 0.5
        edge = math.mul(math.add(math.cast(own, torch.float32), centre - 1), 1 / self.step)
        start = math.cast(math.sub(edge, centre + 0.25), torch.int32)
        start = math.where(math.apply(aten.gt.Scalar, own, 1), start, 0)
        window = math.add(start, math.cast(trace.arange(length), torch.int32))
        positions = math.apply(aten.clamp_max.default, window, self.large - 1)

        (is_before, near), (is_after, far) = (
            (math.apply(aten.eq.Tensor, index, own), weight) for index, weight in self.neighbours(positions)
        )
        weights = math.add(math.where(is_before, near, 0), math.where(is_after, far, 0))
        reads = math.apply(aten.logical_or.default, is_before, is_after)
        reads = math.mul(reads, math.apply(aten.lt.Scalar, window, self.large))
        index = math.cast(positions, torch.int64)
        trace.evaluate(index, weights, reads)

        cells: list[Scalar] = [self.small, length, *[1] * (3 - self.dim)]
        picked = trace.gather(grad, self.dim, math.along(index, self.small * length, self.dim, 4))
        picked = trace.reshape(picked, [*sizes[: self.dim], self.small, length, *sizes[self.dim + 1 :]])
        terms = math.mul(picked, trace.reshape(weights, cells))
        return math.reduce("sum", math.where(trace.reshape(reads, cells), terms, 0), [self.dim + 1])


def _axes(
    trace: Trace,
    image: Tensor,
    small: list[Number],
    large: list[Number],
    align_corners: bool,
    scales: dict[str, Number | None],
) -> list[_Axis]:
    trace.require_kernels()
    trace.insist(image.rank == 4 and len(small) == len(large) == 2, Reason.INVALID)
    trace.insist(image.dtype in FLOATS and image.dtype != torch.float64, Reason.DTYPE)
    trace.require(image.has_plain_format(), reason=Reason.FORMAT)
    if not trace.target.settings.force:
        trace.insist(trace.target.on_gpu, Reason.GPU_ONLY)
        elements = image.size(0) * image.size(1) * large[0] * large[1]
        trace.require(elements >= MIN_ELEMENTS, reason=Reason.TOO_SMALL)
    axes = []
    for dim, part, whole, scale in zip((2, 3), small, large, scales.values(), strict=True):
        trace.require(part > 1, part < whole, reason=Reason.OPTION)
        trace.require(whole <= MAX_SIZE, reason=Reason.TOO_LARGE)
        if align_corners:
            step = (part - 1) / (whole - 1)
        elif scale is None:
            step = part / whole
        else:
            trace.require(part * scale >= whole, part * scale < whole + 1, reason=Reason.NUMBER)
            step = 1 / scale
        axes.append(_Axis(Algebra(trace), dim, part, whole, step, align_corners))
    return axes


@lowering("interpolation", aten.upsample_bilinear2d.default)
def upsample_bilinear(
    trace: Trace, self: Tensor, output_size: list[Number], align_corners: bool, **scales: Number | None
) -> None:
    rows, columns = _axes(trace, self, self.sizes[2:], output_size, align_corners, scales)
    math = Algebra(trace)
    trace.give(
        math.cast(rows.stretch(columns.stretch(math.widen(self))), self.dtype), Strides.SUGGESTED, self
    )


@lowering("interpolation", aten.upsample_bilinear2d_backward.default)
def upsample_bilinear_backward(
    trace: Trace,
    grad_output: Tensor,
    output_size: list[Number],
    input_size: list[Number],
    align_corners: bool,
    **scales: Number | None,
) -> None:
    rows, columns = _axes(trace, grad_output, input_size[2:], output_size, align_corners, scales)
    trace.require_sizes(grad_output, [*input_size[:2], *output_size])
    if trace.target.on_gpu:
        trace.require(~trace.is_deterministic(), reason=Reason.DETERMINISTIC)
    math = Algebra(trace)
    grad = rows.shrink(math.widen(grad_output), [*grad_output.sizes])
    grad = math.cast(columns.shrink(grad, [*input_size[:3], output_size[1]]), grad_output.dtype)
    trace.evaluate(grad)
    trace.give(grad, Strides.SUGGESTED, grad_output)
