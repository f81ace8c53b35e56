"""Layer norm and RMS norm. Everything is deferred, to fuse row by row."""

from __future__ import annotations

import torch

from ...lowering.reasons import Reason
from ...lowering.symbols import Number, Scalar, Tensor, Value
from ...lowering.table import lowering
from ...lowering.trace import Trace
from ..algebra import Algebra
from .common import check_operands, sample

aten = torch.ops.aten


def _row_dims(
    trace: Trace, input: Tensor, shape: list[Number] | list[int], *parameters: Tensor | None
) -> list[int]:
    trace.require_kernels()
    lead = input.rank - len(shape)
    trace.insist(0 < lead < input.rank, Reason.RANK)
    trace.require_sizes(input, [*input.sizes[:lead], *shape])
    check_operands(trace, input, parameters, shape)
    return list(range(lead, input.rank))


@lowering("norm", aten.native_layer_norm.default)
def layer_norm(
    trace: Trace,
    input: Tensor,
    normalized_shape: list[Number],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: Number,
) -> None:
    dims = _row_dims(trace, input, normalized_shape, weight, bias)
    saved = trace.probe(
        lambda: trace.op(
            sample(trace, input, 2, 2), [2], sample(trace, weight, 2), sample(trace, bias, 2), 1e-3
        )
    )[1]
    math = Algebra(trace)
    x = math.widen(input)
    mean, variance = math.moments(x, dims, keep=True)
    rstd = math.rsqrt(math.add(variance, eps))
    y = math.mul_add(math.mul(math.sub(x, mean), rstd), math.parameter(weight), math.parameter(bias))
    trace.give(math.cast(y, input.dtype))
    trace.give(math.cast(mean, saved.dtype))
    trace.give(math.cast(rstd, saved.dtype))


@lowering("norm", aten._fused_rms_norm.default)
def rms_norm(
    trace: Trace, input: Tensor, normalized_shape: list[int], weight: Tensor | None, eps: Number | None
) -> None:
    trace.insist(trace.target.on_gpu, Reason.GPU_ONLY)
    trace.insist(weight is None or weight.dtype == input.dtype, Reason.DTYPE)
    dims = _row_dims(trace, input, normalized_shape, weight)
    math = Algebra(trace)
    x = math.widen(input)
    epsilon: Scalar = torch.finfo(x.dtype).eps if eps is None else eps
    rstd = math.rsqrt(math.add(math.reduce("mean", math.mul(x, x), dims, keep=True), epsilon))
    trace.give(math.cast(math.mul(x, rstd, math.parameter(weight)), input.dtype))
    trace.give(rstd)


@lowering("norm", aten.native_layer_norm_backward.default, aten._fused_rms_norm_backward.default)
def backward(
    trace: Trace,
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: list[Number],
    rstd: Tensor,
    weight: Tensor | None,
    output_mask: list[bool],
    mean: Tensor | None = None,
    bias: Tensor | None = None,
) -> None:
    dims = _row_dims(trace, input, normalized_shape, weight, bias)
    parameters = (weight, bias)[: len(output_mask) - 1]
    trace.insist(
        all(each or not wanted for each, wanted in zip(parameters, output_mask[1:], strict=True)),
        Reason.OPTION,
    )
    trace.insist(grad_out.dtype == input.dtype, Reason.DTYPE)
    # Eager's backward pass looks only at the weight for a wider dtype, and so rejects a lone wide bias.
    trace.insist(weight is not None or bias is None or bias.dtype == input.dtype, Reason.DTYPE)
    trace.require_sizes(grad_out, input.sizes)
    check_operands(trace, input, [mean, rstd], [*input.sizes[: dims[0]], *[1] * len(dims)])

    math = Algebra(trace)
    grad, x, scale = math.widen(grad_out), math.widen(input), math.widen(rstd)
    normal = math.mul(math.sub(x, math.widen(mean)) if mean else x, scale)
    gradients: list[Value | None] = []
    for parameter, factor, wanted in zip(parameters, (normal, None), output_mask[1:], strict=False):
        if parameter and wanted:
            gradients.append(
                math.cast(math.reduce("sum", math.mul(grad, factor), range(dims[0])), parameter.dtype)
            )
        else:
            gradients.append(None)
    input_grad = None
    if output_mask[0]:
        weighted = math.mul(grad, math.parameter(weight))
        along = math.reduce("mean", math.mul(weighted, normal), dims, keep=True)
        if mean:
            weighted = math.sub(weighted, math.reduce("mean", weighted, dims, keep=True))
        input_grad = math.cast(math.mul(math.mul_add(normal, math.neg(along), weighted), scale), input.dtype)
    for result in (input_grad, *gradients):
        trace.give(result)
