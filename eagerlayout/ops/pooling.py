"""2-d pooling with small windows, as pointwise ops on shifted views, so that it fuses with what feeds it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import torch

from ..config.limits import LIMITS
from ..lowering.elementwise import FLOATS
from ..lowering.reasons import Reason
from ..lowering.strides import Strides
from ..lowering.symbols import Number, Scalar, Tensor, Value
from ..lowering.table import lowering
from ..lowering.trace import Trace
from .algebra import Algebra

aten = torch.ops.aten

# Each tap is a load. An average over a larger window, if windows do not overlap, is a reduction instead.
MAX_TAPS = 16
# Below this, building the graph takes the host longer than ATen's kernel takes the GPU.
MIN_ELEMENTS = 1 << 22


class _Windows:
    def __init__(
        self,
        trace: Trace,
        input: Tensor,
        kernel: list[int],
        stride: list[int],
        padding: list[int],
        ceil_mode: bool,
        *,
        any_size: bool = False,
    ) -> None:
        trace.require_kernels()
        trace.insist(input.dtype in FLOATS, Reason.DTYPE)
        options = (kernel, stride or kernel, padding)
        trace.insist(input.rank == 4, Reason.RANK)
        trace.insist(all(len(each) in (1, 2) for each in options), Reason.INVALID)
        self.kernel, self.stride, self.padding = ((each[0], each[-1]) for each in options)
        valid = all(k > 0 and s > 0 and 0 <= 2 * p <= k for k, s, p in self._by_dim())
        trace.insist(valid, Reason.INVALID)
        if not trace.target.settings.force and not any_size:
            trace.require(input.numel >= MIN_ELEMENTS, reason=Reason.TOO_SMALL)
        trace.require(input.has_plain_format(), reason=Reason.FORMAT)
        self.trace, self.algebra = trace, Algebra(trace)
        self.input_sizes = input.sizes
        self.output_sizes = input.sizes[:2]
        # How far past the image a window may reach. In ceil mode the last one need only start inside it.
        self.margins = [min(p + s - 1, k - 1) if ceil_mode else p for k, s, p in self._by_dim()]
        for size, (k, s, p), margin in zip(input.sizes[2:], self._by_dim(), self.margins, strict=True):
            trace.require(size + 2 * p >= k, reason=Reason.WINDOW_OVERHANGS)
            self.output_sizes.append((size + p + margin - k) // s + 1)

    def _by_dim(self) -> list[tuple[int, int, int]]:
        return list(zip(self.kernel, self.stride, self.padding, strict=True))

    @property
    def tile(self) -> bool:
        """Whether each pixel lies in one window."""
        return self.kernel == self.stride and self.padding == (0, 0)

    def _reaches(self) -> list[range]:
        """For rows and for columns, how far from a cell lie the outputs whose windows touch it."""
        return [range(-((k - 1 - p) // s), (s - 1 + p) // s + 1) for k, s, p in self._by_dim()]

    def _shifts(
        self,
        value: Value,
        sizes: Sequence[Number],
        margins: Sequence[int],
        fill: float,
        starts: Sequence[tuple[int, int]],
        step: tuple[int, int],
        counts: Sequence[Number],
    ) -> list[Value]:
        """For each start, every `step`-th pixel from there on, with `margins` of `fill` around."""
        sizes = list(sizes)
        for dim, margin in enumerate(margins, 2):
            if margin:
                value = self.algebra.pad(value, sizes, dim, margin, margin, fill)
                sizes[dim] += 2 * margin
        _, channels, height, width = sizes
        strides: list[Scalar] = [channels * height * width, height * width, width * step[0], step[1]]
        return [
            self.trace.view(
                value, [*sizes[:2], *counts], strides, width * (row + margins[0]) + column + margins[1]
            )
            for row, column in starts
        ]

    def tap_offsets(self) -> list[tuple[int, int]]:
        rows, columns = (range(-p, k - p) for k, _, p in self._by_dim())
        return list(itertools.product(rows, columns))

    def taps(self, value: Value, fill: float) -> list[Value]:
        """What each position of the window sees, in the output's shape."""
        self.trace.insist(math.prod(self.kernel) <= MAX_TAPS, Reason.WINDOW)
        return self._shifts(
            value,
            self.input_sizes,
            self.margins,
            fill,
            self.tap_offsets(),
            self.stride,
            self.output_sizes[2:],
        )

    def cell_counts(self) -> list[Number]:
        """The input is cut into cells of one stride each way, whose pixels lie in the same few windows."""
        counts = [size // s for size, s in zip(self.input_sizes[2:], self.stride, strict=True)]
        self.trace.require(
            *(n * s == size for n, s, size in zip(counts, self.stride, self.input_sizes[2:], strict=True)),
            reason=Reason.UNEVEN_STEP,
        )
        return counts

    def by_cell(self, value: Value, fill: float) -> list[Value]:
        """The outputs whose windows touch each cell, shaped to broadcast over `cell_shape`."""
        rows, columns = self.cell_counts()
        reaches = self._reaches()
        self.trace.insist(2 * len(reaches[0]) * len(reaches[1]) <= LIMITS.kernel_operands, Reason.WINDOW)
        margins = [0 if k == s and not p else k + 1 for k, s, p in self._by_dim()]
        starts = list(itertools.product(reaches[0], reaches[1]))
        shifted = self._shifts(value, self.output_sizes, margins, fill, starts, (1, 1), [rows, columns])
        return [self.trace.reshape(each, [*self.input_sizes[:2], rows, 1, columns, 1]) for each in shifted]

    def cell_masks(self) -> list[Value]:
        """For each of `by_cell`'s values, which of a cell's pixels its window holds."""
        algebra = self.algebra

        def masks(reach: range, k: int, s: int, p: int, shape: list[int]) -> list[Value]:
            pixels = self.trace.reshape(self.trace.arange(s), shape)
            return [
                algebra.mul(
                    algebra.apply(aten.ge.Scalar, pixels, self.trace.number(step * s - p)),
                    algebra.apply(aten.lt.Scalar, pixels, self.trace.number(step * s - p + k)),
                )
                for step in reach
            ]

        shapes = [self.stride[0], 1, 1], [self.stride[1]]
        rows, columns = (
            masks(reach, *window, shape)
            for reach, window, shape in zip(self._reaches(), self._by_dim(), shapes, strict=True)
        )
        return [algebra.mul(row, column) for row, column in itertools.product(rows, columns)]

    def pixel_counts(self) -> Value:
        """How many pixels of each window lie inside the image."""
        algebra, counts = self.algebra, []
        for size, outputs, (k, s, p) in zip(
            self.input_sizes[2:], self.output_sizes[2:], self._by_dim(), strict=True
        ):
            start = algebra.sub(algebra.mul(algebra.cast(self.trace.arange(outputs), torch.int32), s), p)
            stop = algebra.apply(aten.clamp_max.default, algebra.add(start, k), size)
            counts.append(algebra.sub(stop, algebra.apply(aten.clamp_min.default, start, 0)))
        return algebra.mul(self.trace.reshape(counts[0], [self.output_sizes[2], 1]), counts[1])

    def cell_shape(self) -> list[Scalar]:
        rows, columns = self.cell_counts()
        return [rows, self.stride[0], columns, self.stride[1]]


def _max_windows(
    trace: Trace,
    self: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
) -> _Windows:
    trace.insist(dilation in ([1], [1, 1]), Reason.OPTION)
    windows = _Windows(trace, self, kernel_size, stride, padding, ceil_mode)
    trace.require(self.size(2) * self.size(3) < 2**30, reason=Reason.TOO_LARGE)
    return windows


@lowering("pooling", aten.max_pool2d_with_indices.default)
def max_pool(trace: Trace, **arguments: Tensor) -> None:
    input = arguments["self"]
    windows = _max_windows(trace, **arguments)  # type: ignore[arg-type]
    algebra, width = windows.algebra, input.size(3)
    taps = windows.taps(trace.value(input), -math.inf)

    height, length = windows.output_sizes[2:]
    rows = algebra.mul(
        trace.reshape(algebra.cast(trace.arange(height), torch.int32), [height, 1]), windows.stride[0]
    )
    columns = algebra.mul(algebra.cast(trace.arange(length), torch.int32), windows.stride[1])
    corner = algebra.add(algebra.mul(rows, width), columns)
    # As in ATen, the first largest wins, or the last NaN, or else the first pixel inside the image.
    # `maximum` would not do even for the value alone, since it prefers +0 to an earlier -0.
    top, left = (
        algebra.apply(aten.clamp_min.default, algebra.sub(each, margin), 0)
        for each, margin in zip((rows, columns), windows.padding, strict=True)
    )
    index, best = algebra.add(algebra.mul(top, width), left), trace.constant(-math.inf, [], input.dtype)
    for tap, (row, column) in zip(taps, windows.tap_offsets(), strict=True):
        larger, undefined = algebra.apply(aten.gt.Tensor, tap, best), algebra.apply(aten.isnan.default, tap)
        wins = algebra.apply(aten.bitwise_or.Tensor, larger, undefined)
        index, best = (
            algebra.where(wins, algebra.add(corner, width * row + column), index),
            tap if tap is taps[0] else algebra.where(wins, tap, best),
        )
    if trace.needs_grad():
        # Store narrow indices: the backward pass reads each once for every pixel of its window.
        if trace.target.on_gpu and input.size(2) * width <= 2**15:
            index = algebra.cast(index, torch.int16)
        trace.evaluate(best, index)
    trace.give(best, Strides.SUGGESTED, input)
    trace.give(algebra.cast(index, torch.int64), Strides.SUGGESTED, input)


@lowering("pooling", aten.max_pool2d_with_indices_backward.default)
def max_pool_backward(trace: Trace, grad_output: Tensor, indices: Tensor, **arguments: Tensor) -> None:
    input = arguments["self"]
    windows = _max_windows(trace, **arguments)  # type: ignore[arg-type]
    trace.insist(grad_output.dtype == input.dtype and indices.dtype == torch.int64, Reason.DTYPE)
    trace.require_sizes(grad_output, windows.output_sizes)
    trace.require_sizes(indices, windows.output_sizes)
    # Only the forward lowering's indices are known to lie inside their windows.
    trace.require(indices.is_pending(), reason=Reason.STORED_INDICES)
    algebra = windows.algebra
    own = algebra.cast(
        trace.reshape(trace.arange(input.size(2) * input.size(3)), windows.cell_shape()), torch.int32
    )
    grads = windows.by_cell(algebra.widen(grad_output), 0)
    winners = windows.by_cell(algebra.cast(trace.value(indices), torch.int32), -1)
    shares = [
        algebra.where(algebra.apply(aten.eq.Tensor, winner, own), grad, 0)
        for winner, grad in zip(winners, grads, strict=True)
    ]
    total = algebra.cast(functools.reduce(algebra.add, shares), input.dtype)
    trace.give(trace.reshape(total, input.sizes), Strides.SUGGESTED, input)


def _average_windows(
    trace: Trace,
    self: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> _Windows:
    trace.insist(divisor_override is None, Reason.OPTION)
    # ATen's channels-last backward kernel is wrong for padded windows, so lowering those pays at any size.
    windows = _Windows(trace, self, kernel_size, stride, padding, ceil_mode=False, any_size=any(padding))
    # Ceil mode changes nothing if the windows cover the image exactly.
    if ceil_mode:
        trace.insist(windows.tile, Reason.OPTION)
        windows.cell_counts()
    return windows


@lowering("pooling", aten.avg_pool2d.default)
def average_pool(trace: Trace, **arguments: Tensor) -> None:
    input = arguments["self"]
    windows = _average_windows(trace, **arguments)  # type: ignore[arg-type]
    trace.insist(windows.tile, Reason.OVERLAPPING_WINDOWS)
    algebra = windows.algebra
    if math.prod(windows.kernel) <= MAX_TAPS:
        taps = windows.taps(algebra.widen(input), 0)
        mean = algebra.cast(algebra.mul(functools.reduce(algebra.add, taps), 1 / len(taps)), input.dtype)
    else:
        cells = trace.reshape(algebra.widen(input), [*input.sizes[:2], *windows.cell_shape()])
        mean = algebra.cast(algebra.reduce("mean", cells, [3, 5]), input.dtype)
        trace.evaluate(mean)
    trace.give(mean, Strides.SUGGESTED, input)


@lowering("pooling", aten.avg_pool2d_backward.default)
def average_pool_backward(trace: Trace, grad_output: Tensor, **arguments: Tensor) -> None:
    input = arguments["self"]
    windows = _average_windows(trace, **arguments)  # type: ignore[arg-type]
    trace.insist(grad_output.dtype == input.dtype, Reason.DTYPE)
    trace.require_sizes(grad_output, windows.output_sizes)
    algebra, cells = windows.algebra, windows.cell_shape()
    if windows.tile:
        (share,) = windows.by_cell(algebra.mul(trace.value(grad_output), 1 / math.prod(windows.kernel)), 0)
        lead = input.sizes[:2]
        spread = algebra.expand(share, [*lead, cells[0], 1, cells[2], 1], [*lead, *cells])
    else:
        trace.insist(any(windows.padding), Reason.OVERLAPPING_WINDOWS)
        trace.require(input.is_hidden(), reason=Reason.NOT_HIDDEN)
        trace.require(input.is_contiguous(), reason=Reason.STRIDES)
        grad = algebra.widen(grad_output)
        if arguments["count_include_pad"]:
            grad = algebra.mul(grad, 1 / math.prod(windows.kernel))
        else:
            grad = algebra.apply(aten.div.Tensor, grad, algebra.cast(windows.pixel_counts(), grad.dtype))
        shares = (
            algebra.where(inside, share, 0)
            for inside, share in zip(windows.cell_masks(), windows.by_cell(grad, 0), strict=True)
        )
        spread = algebra.cast(functools.reduce(algebra.add, shares), input.dtype)
    trace.give(trace.reshape(spread, input.sizes), Strides.SUGGESTED, input)
