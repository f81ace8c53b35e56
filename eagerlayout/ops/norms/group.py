"""Group norm. Each channel is reduced first and the groups after, which suits channels-last as well."""

from __future__ import annotations

import torch

from ...lowering.reasons import Reason
from ...lowering.strides import Strides
from ...lowering.symbols import Number, Scalar, Tensor, Value
from ...lowering.table import lowering
from ...lowering.trace import Trace
from ..algebra import Algebra
from .common import check_operands, sample

aten = torch.ops.aten


class _Shapes:
    """Moves values between the shapes (N, C), (N, groups, C / groups) and the input's."""

    def __init__(
        self, trace: Trace, input: Tensor, batch: Number, channels: Number, area: Number, groups: int
    ) -> None:
        trace.require_kernels()
        trace.insist(input.rank >= 3, Reason.RANK)
        trace.insist(groups > 0, Reason.INVALID)
        trace.require(
            input.size(0) == batch,
            input.size(1) == channels,
            input.numel == batch * channels * area,
            reason=Reason.SHAPES,
        )
        trace.require(channels // groups * groups == channels, reason=Reason.INVALID)
        trace.require(input.is_contiguous() & ~input.suggests_channels_last(), reason=Reason.NOT_ROW_MAJOR)
        self._trace = trace
        self._input = input
        self._groups = groups
        self.spatial = list(range(2, input.rank))

    def grouped(self, value: Value) -> Value:
        """From (N, C) or (C,)."""
        lead = self._input.sizes[: value.rank - 1]
        return self._trace.reshape(value, [*lead, self._groups, self._input.size(1) // self._groups])

    def per_group(self, value: Value) -> Value:
        """From (N, groups)."""
        return self._trace.reshape(value, [self._input.size(0), self._groups, 1])

    def spread(self, math: Algebra, value: Value) -> Value:
        """From (N, groups, C / groups or 1) to what broadcasts with the input."""
        batch, channels = self._input.sizes[:2]
        sizes: list[Scalar] = [batch, self._groups, channels // self._groups]
        whole = math.add(value, self._trace.constant(-0.0, sizes, value.dtype))
        return self._trace.reshape(whole, [batch, channels, *[1] * len(self.spatial)])


@lowering("norm", aten.native_group_norm.default)
def group_norm(
    trace: Trace,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    N: Number,
    C: Number,
    HxW: Number,
    group: int,
    eps: Number,
) -> None:
    shapes = _Shapes(trace, input, N, C, HxW, group)
    check_operands(trace, input, [weight, bias], [C])
    samples = [sample(trace, input, 1, 2, 2), sample(trace, weight, 2), sample(trace, bias, 2)]
    saved = trace.probe(lambda: trace.op(*samples, 1, 2, 2, 1, 1e-3))[1]

    math = Algebra(trace)
    x = math.widen(input)
    means, variances = math.moments(x, shapes.spatial)
    trace.evaluate(means, variances)
    mean, between_channels = math.moments(shapes.grouped(means), [2])
    within_channels = math.reduce("mean", shapes.grouped(variances), [2])
    rstd = math.rsqrt(math.add(math.add(within_channels, between_channels), eps))
    centre = shapes.spread(math, shapes.per_group(mean))
    scale = shapes.spread(
        math, math.mul(shapes.per_group(rstd), shapes.grouped(math.widen(weight)) if weight else None)
    )
    trace.evaluate(centre, scale)
    offset = trace.reshape(math.widen(bias), [C, *[1] * len(shapes.spatial)]) if bias else None
    trace.give(math.cast(math.mul_add(math.sub(x, centre), scale, offset), input.dtype))
    trace.give(math.cast(mean, saved.dtype))
    trace.give(math.cast(rstd, saved.dtype))


@lowering("norm", aten.native_group_norm_backward.default)
def group_norm_backward(
    trace: Trace,
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    N: Number,
    C: Number,
    HxW: Number,
    group: int,
    output_mask: list[bool],
) -> None:
    shapes = _Shapes(trace, input, N, C, HxW, group)
    trace.insist(weight is not None or not any(output_mask[1:]), Reason.OPTION)
    trace.insist(grad_out.dtype == input.dtype, Reason.DTYPE)
    trace.require_sizes(grad_out, input.sizes)
    check_operands(trace, input, [weight], [C])
    check_operands(trace, input, [mean, rstd], [N, group])

    math = Algebra(trace)
    grad, x = math.widen(grad_out), math.widen(input)
    centre = shapes.spread(math, shapes.per_group(math.widen(mean)))
    trace.evaluate(centre)
    centred = math.sub(x, centre)
    sums, products = (math.reduce("sum", each, shapes.spatial) for each in (grad, math.mul(grad, centred)))
    trace.evaluate(sums, products, read_again=[x])
    scale = shapes.per_group(math.widen(rstd))
    sums, products = shapes.grouped(sums), math.mul(shapes.grouped(products), scale)

    gradients: list[Value | None] = [None, None]
    for position, terms in enumerate((products, sums)):
        if weight is not None and output_mask[position + 1]:
            gradients[position] = math.cast(trace.reshape(math.reduce("sum", terms, [0]), [C]), weight.dtype)
    if any(gradients):
        trace.evaluate(*filter(None, gradients))
    input_grad = None
    if output_mask[0]:
        # The input's gradient is gain * grad + slope * centred + shift.
        weights = shapes.grouped(math.widen(weight)) if weight else None
        share = math.mul(scale, -1.0 / HxW)
        slope = math.mul(share, scale, math.reduce("mean", math.mul(products, weights), [2], keep=True))
        shift = math.mul(share, math.reduce("mean", math.mul(sums, weights), [2], keep=True))
        gain, slope, shift = (shapes.spread(math, each) for each in (math.mul(scale, weights), slope, shift))
        trace.evaluate(gain, slope, shift)
        input_grad = math.cast(math.mul_add(grad, gain, math.mul_add(centred, slope, shift)), input.dtype)
    trace.give(input_grad, _input_gradient_strides(trace), input)
    for result in gradients:
        trace.give(result)


def _input_gradient_strides(trace: Trace) -> Strides:
    """Newer versions of torch keep even the strides of the input's size-1 dimensions."""
    x = torch.ones(4, device=trace.target.device).as_strided((2, 1, 2), (2, 7, 1))
    statistic = x.new_ones(2, 1)
    gradient = trace.probe(
        lambda: trace.op(x, x, statistic, statistic, None, 2, 1, 2, 1, [True, False, False])
    )[0]
    return Strides.PRESERVED if gradient.stride() == x.stride() else Strides.CONTIGUOUS
