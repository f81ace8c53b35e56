"""Batch norm. Training reduces at once and defers the normalisation; eval is all pointwise, and may fold."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ...ir.program import HALVES
from ...lowering.reasons import Reason
from ...lowering.strides import Strides
from ...lowering.symbols import Number, Tensor, Value
from ...lowering.table import Op, lowering
from ...lowering.trace import Trace
from ..algebra import Algebra
from .common import check_operands, sample

aten = torch.ops.aten


def _check(trace: Trace, input: Tensor, *parameters: Tensor | None) -> list[int]:
    """Returns the dimensions to reduce."""
    trace.insist(input.rank >= 2, Reason.INVALID)
    check_operands(trace, input, parameters, [input.size(1)])
    trace.require(input.has_plain_format(), reason=Reason.FORMAT)
    return [0, *range(2, input.rank)]


def _probe(
    trace: Trace, forward: Op, input: Tensor, parameters: Sequence[Tensor | None], training: bool
) -> torch.Tensor:
    """Declines unless `forward` takes this rank and these dtypes. Returns a sample of its saved mean."""
    samples = [sample(trace, input, *[2] * input.rank), *(sample(trace, each, 2) for each in parameters)]
    return trace.probe(lambda: forward(*samples, training, 0.1, 1e-3))[1]


def _require_for_cudnn(trace: Trace, vectors: Sequence[Tensor | None], eps: Number) -> None:
    """Guards for what cuDNN's ops require beyond ATen's own, which no probe shows."""
    trace.require(eps >= 0, reason=Reason.NUMBER)
    trace.require(*(each.is_contiguous() for each in vectors if each is not None), reason=Reason.STRIDES)


def _by_channel(trace: Trace, input: Tensor, value: Value) -> Value:
    return trace.reshape(value, [input.size(1)] + [1] * (input.rank - 2))


@lowering("norm", aten.cudnn_batch_norm.default)
def cudnn_batch_norm(
    trace: Trace,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    exponential_average_factor: Number,
    epsilon: Number,
) -> None:
    vectors = (weight, bias, running_mean, running_var)
    _require_for_cudnn(trace, vectors, epsilon)
    batch_norm(trace, input, *vectors, training, exponential_average_factor, epsilon)
    trace.give_empty(torch.uint8)


@lowering("norm", aten.native_batch_norm.default)
def batch_norm(
    trace: Trace,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: Number,
    eps: Number,
) -> None:
    trace.insist(not trace.target.settings.exact, trace.target.why_exact)
    if training:
        trace.require_kernels()
    elif not trace.target.compiles:
        trace.require(input.is_foldable(), reason=trace.target.why_no_kernels)
    parameters = (weight, bias, running_mean, running_var)
    dims = _check(trace, input, *parameters)
    running = [each for each in (running_mean, running_var) if each is not None]
    trace.insist(len(running) == 2 or (training and not running), Reason.INVALID)
    saved = _probe(trace, trace.op, input, parameters, training)
    if training:
        for each in running:
            others = [other for other in (input, *parameters) if other is not None and other is not each]
            trace.require(each.is_dense(), reason=Reason.STRIDED_WRITE)
            trace.require(*(each.is_disjoint_from(other) for other in others), reason=Reason.OVERLAP)
            trace.escape(each)

    math = Algebra(trace)
    gain, offset = (math.parameter(each, weight=not training) for each in (weight, bias))
    if training:
        count = input.numel // input.size(1)
        trace.require(count > 1, reason=Reason.TOO_FEW)
        # Without an epsilon, some of eager's kernels give a constant channel zeros and others NaN.
        trace.require(eps > 0, reason=Reason.NUMBER)
        mean, variance = math.moments(math.widen(input), dims)
    else:
        mean, variance = (math.widen(each, weight=True) for each in running)
    invstd = math.rsqrt(math.add(variance, eps))
    scale = math.mul(invstd, gain)
    if training:
        shares = ((mean, momentum), (variance, momentum * count / (count - 1)))
        writes = [
            (
                math.cast(
                    math.apply(aten.add.Tensor, math.mul(math.widen(each), 1 - momentum), new, alpha=share),
                    each.dtype,
                ),
                each,
            )
            for each, (new, share) in zip(running, shares, strict=False)
        ]
        # The result may stay pending until the backward pass, so it reads a copy and borrows no parameter.
        offset = offset and math.mul(offset, 1.0)
        trace.evaluate(mean, invstd, scale, *([offset] if offset else []), writes=writes)

    # Folding the mean into the offset would leave its rounding error, times the scale, in a constant channel.
    centred = math.sub(trace.value(input), _by_channel(trace, input, mean))
    y = math.mul_add(centred, _by_channel(trace, input, scale), offset and _by_channel(trace, input, offset))
    preserves = trace.target.on_gpu and trace.op is aten.native_batch_norm.default
    trace.give(math.cast(y, input.dtype), Strides.PRESERVED if preserves else Strides.SUGGESTED, input)
    for statistic in (mean, invstd):
        if saved.numel():
            trace.give(math.cast(statistic, saved.dtype))
        else:
            trace.give_empty(saved.dtype)


@lowering("norm", aten.cudnn_batch_norm_backward.default)
def cudnn_batch_norm_backward(
    trace: Trace,
    input: Tensor,
    grad_output: Tensor,
    weight: Tensor,
    save_mean: Tensor,
    save_var: Tensor,
    epsilon: Number,
    **_: object,
) -> None:
    _require_for_cudnn(trace, (weight, save_mean, save_var), epsilon)
    # The forward op asks the same of the rank and the dtypes.
    _probe(trace, aten.cudnn_batch_norm.default, input, (weight, weight, save_mean, save_var), True)
    batch_norm_backward(trace, grad_output, input, weight, save_mean, save_var, True, [True] * 3)


@lowering("norm", aten.native_batch_norm_backward.default)
def batch_norm_backward(
    trace: Trace,
    grad_out: Tensor,
    input: Tensor,
    weight: Tensor | None,
    save_mean: Tensor | None,
    save_invstd: Tensor | None,
    train: bool,
    output_mask: list[bool],
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    **_: object,
) -> None:
    trace.require_kernels()
    trace.insist(train, Reason.EVAL_BACKWARD)
    trace.insist(save_mean is not None and save_invstd is not None, Reason.OPTION)
    trace.insist(weight is not None or not any(output_mask[1:]), Reason.OPTION)
    trace.insist(grad_out.dtype == input.dtype, Reason.DTYPE)
    assert save_mean and save_invstd
    dims = _check(trace, input, weight, running_mean, running_var)
    _check(trace, input, save_mean, save_invstd)
    trace.require_sizes(grad_out, input.sizes)

    math = Algebra(trace)
    grad, mean, invstd = math.widen(grad_out), math.widen(save_mean), math.widen(save_invstd)
    x = trace.value(input)
    centred = math.sub(x, _by_channel(trace, input, mean))
    bias_grad = math.reduce("sum", grad, dims)
    weight_grad = math.mul(math.reduce("sum", math.mul(grad, centred), dims), invstd)
    # The input's gradient is scale * grad + slope * centred + shift.
    scale = math.mul(invstd, math.parameter(weight))
    share = math.mul(scale, -1.0 / (input.numel // input.size(1)))
    slope, shift = math.mul(share, invstd, weight_grad), math.mul(share, bias_grad)
    # Folding the mean into the shift costs less than half precision's rounding, and nothing in a constant
    # channel, whose slope is zero.
    if input.dtype in HALVES:
        centred, shift = x, math.mul_add(math.neg(mean), slope, shift)

    results: list[Value | None] = [None, None]
    for position, gradient in enumerate((weight_grad, bias_grad)):
        if weight is not None and output_mask[position + 1]:
            results[position] = math.cast(gradient, weight.dtype)
    needed = [each for each in results if each] + ([scale, slope, shift] if output_mask[0] else [])
    trace.insist(bool(needed), Reason.OPTION)
    trace.evaluate(*needed, read_again=[x])
    input_grad = None
    if output_mask[0]:
        scale, slope, shift = (_by_channel(trace, input, each) for each in (scale, slope, shift))
        input_grad = math.cast(
            math.mul_add(trace.value(grad_out), scale, math.mul_add(centred, slope, shift)), input.dtype
        )
    trace.give(input_grad, Strides.SUGGESTED, input)
    for result in results:
        trace.give(result)
