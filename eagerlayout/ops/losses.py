"""Softmax, log-softmax and the negative log likelihood that makes cross entropy of it."""

from __future__ import annotations

import torch

from ..lowering.elementwise import FLOATS
from ..lowering.reasons import Reason
from ..lowering.symbols import Number, Tensor, Value
from ..lowering.table import lowering
from ..lowering.trace import Trace
from .algebra import Algebra
from .copies import wrap_dim

aten = torch.ops.aten

_NONE, _MEAN, _SUM = range(3)


@lowering("softmax", aten._softmax.default, aten._log_softmax.default)
def softmax(trace: Trace, self: Tensor, dim: int, half_to_float: bool) -> None:
    trace.require_kernels()
    trace.insist(self.dtype in FLOATS, Reason.DTYPE)
    trace.insist(not half_to_float or (self.dtype == torch.float16 and trace.target.on_gpu), Reason.INVALID)
    dims, math = [wrap_dim(trace, dim, self.rank)], Algebra(trace)
    x = math.widen(self)
    shifted = math.sub(x, math.reduce("max", x, dims, keep=True))
    powers = math.exp_of_negative(shifted)
    total = math.reduce("sum", powers, dims, keep=True)
    if trace.op is aten._softmax.default:
        result = math.mul(powers, math.apply(aten.reciprocal.default, total))
    else:
        result = math.sub(shifted, math.apply(aten.log.default, total))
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


def _targets(
    trace: Trace, scores: Tensor, target: Tensor, weight: Tensor | None, ignore_index: Number
) -> tuple[Value, Value]:
    """The targets, and a mask of the score that each picks."""
    trace.require_kernels()
    trace.insist(weight is None, Reason.CLASS_WEIGHTS)
    trace.insist(scores.rank == 2, Reason.RANK)
    trace.insist(scores.dtype in FLOATS and target.dtype == torch.int64, Reason.DTYPE)
    trace.require_sizes(target, [scores.size(0)])
    trace.require(scores.size(1) < 2**31, reason=Reason.TOO_LARGE)
    if not trace.target.on_gpu:
        # For any other target, eager's kernel raises the error.
        trace.require(target.is_in_range(scores.size(1), ignore_index), reason=Reason.INVALID)
    math = Algebra(trace)
    # A target that this wraps around is out of range, and so either ignored or reported.
    column = math.cast(trace.reshape(trace.value(target), [scores.size(0), 1]), torch.int32)
    positions = math.cast(trace.arange(scores.size(1)), torch.int32)
    return trace.value(target), math.apply(aten.eq.Tensor, positions, column)


@lowering("softmax", aten.nll_loss_forward.default)
def nll_loss(
    trace: Trace, self: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: Number
) -> None:
    """Picks each row's score with a masked sum, so that the log-probabilities are never stored."""
    trace.insist(reduction in (_MEAN, _SUM), Reason.OPTION)
    trace.require(self.is_pending(), reason=Reason.NO_GAIN)
    math = Algebra(trace)
    classes, picks = _targets(trace, self, target, weight, ignore_index)
    picked = math.reduce("sum", math.pick(picks, math.widen(self)), [1])
    trace.evaluate(picked)
    counted = math.apply(aten.ne.Scalar, classes, ignore_index)
    loss = math.reduce("sum", math.where(counted, math.neg(picked), 0), [0])
    count = math.reduce("sum", math.cast(counted, picked.dtype), [0])
    if reduction == _MEAN:
        loss = math.apply(aten.div.Tensor, loss, count)
    loss, count = math.cast(loss, self.dtype), math.cast(count, self.dtype)
    if trace.target.on_gpu:
        outside = math.apply(
            aten.logical_or.default,
            math.apply(aten.lt.Scalar, classes, trace.number(0)),
            math.apply(aten.ge.Scalar, classes, self.size(1)),
        )
        valid = math.apply(aten.logical_not.default, math.reduce("sum", math.mul(outside, counted), [0]))
        trace.evaluate(loss, count, valid)
        trace.assert_on_device(valid)
    else:
        trace.evaluate(loss, count)
    trace.give(loss)
    trace.give(count)


@lowering("softmax", aten.nll_loss_backward.default)
def nll_loss_backward(
    trace: Trace,
    grad_output: Tensor,
    self: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: Number,
    total_weight: Tensor,
) -> None:
    trace.insist(reduction in (_NONE, _MEAN, _SUM), Reason.OPTION)
    trace.insist(
        grad_output.dtype == total_weight.dtype == self.dtype and total_weight.rank == 0, Reason.DTYPE
    )
    math = Algebra(trace)
    classes, picks = _targets(trace, self, target, weight, ignore_index)
    trace.require_sizes(grad_output, [self.size(0)] if reduction == _NONE else [])
    grad = trace.value(grad_output)
    if reduction == _MEAN:
        grad = math.apply(aten.div.Tensor, grad, trace.value(total_weight))
    by_row = math.where(math.apply(aten.ne.Scalar, classes, ignore_index), math.neg(grad), 0)
    trace.give(math.pick(picks, trace.reshape(by_row, [self.size(0), 1])))
