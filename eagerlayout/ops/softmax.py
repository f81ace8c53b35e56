"""Softmax and log-softmax, with their backward passes."""

from __future__ import annotations

from math import inf

import torch

from ..lowering.elementwise import FLOATS
from ..lowering.reasons import Reason
from ..lowering.symbols import Tensor
from ..lowering.table import lowering
from ..lowering.trace import Trace
from .algebra import Algebra
from .copies import wrap_dim

aten = torch.ops.aten


@lowering("softmax", aten._softmax.default, aten._log_softmax.default, aten._safe_softmax.default)
def softmax(
    trace: Trace, self: Tensor, dim: int, half_to_float: bool = False, dtype: torch.dtype | None = None
) -> None:
    trace.require_kernels()
    trace.insist(self.dtype in FLOATS and dtype in (None, self.dtype), Reason.DTYPE)
    trace.insist(not half_to_float or (self.dtype == torch.float16 and trace.target.on_gpu), Reason.INVALID)
    dims, math = [wrap_dim(trace, dim, self.rank)], Algebra(trace)
    x = math.widen(self)
    peak = math.reduce("max", x, dims, keep=True)
    shifted = math.sub(x, peak)
    powers = math.exp_of_negative(shifted)
    total = math.reduce("sum", powers, dims, keep=True)
    if trace.op is aten._log_softmax.default:
        result = math.sub(shifted, math.apply(aten.log.default, total))
    else:
        result = math.mul(powers, math.apply(aten.reciprocal.default, total))
    if trace.op is aten._safe_softmax.default:
        # Attention's math path gives zeros for a row that is all masked.
        result = math.where(math.apply(aten.ne.Scalar, peak, trace.number(-inf)), result, 0)
    trace.give(result if half_to_float else math.cast(result, self.dtype))


@lowering("softmax", aten._softmax_backward_data.default, aten._log_softmax_backward_data.default)
def softmax_backward(
    trace: Trace, grad_output: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype
) -> None:
    trace.require_kernels()
    half_to_float = trace.target.on_gpu and (output.dtype, input_dtype) == (torch.float32, torch.float16)
    trace.insist(output.dtype == grad_output.dtype and output.dtype in FLOATS, Reason.DTYPE)
    trace.insist(input_dtype == output.dtype or half_to_float, Reason.DTYPE)
    trace.require_sizes(grad_output, output.sizes)
    dims, math = [wrap_dim(trace, dim, output.rank)], Algebra(trace)
    grad, y = math.widen(grad_output), math.widen(output)
    if trace.op is aten._softmax_backward_data.default:
        result = math.mul(y, math.sub(grad, math.reduce("sum", math.mul(grad, y), dims, keep=True)))
    else:
        result = math.mul_add(
            math.exp_of_negative(y), math.neg(math.reduce("sum", grad, dims, keep=True)), grad
        )
    trace.give(math.cast(result, input_dtype))
