"""Losses. Cross entropy is a log-softmax and then the negative log likelihood."""

from __future__ import annotations

import torch

from ..lowering.elementwise import FLOATS
from ..lowering.reasons import Reason
from ..lowering.symbols import Number, Tensor, Value
from ..lowering.table import lowering
from ..lowering.trace import Trace
from .algebra import Algebra

aten = torch.ops.aten

_NONE, _MEAN, _SUM = range(3)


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
        # If a class is out of range, eager's kernel runs and raises the error.
        trace.require(target.is_in_range(scores.size(1), ignore_index), reason=Reason.INVALID)
    math = Algebra(trace)
    # A target that this wraps around is out of range, and so either ignored or reported.
    column = math.cast(trace.reshape(trace.value(target), [scores.size(0), 1]), torch.int32)
    positions = math.cast(trace.arange(scores.size(1)), torch.int32)
    return trace.value(target), math.apply(aten.eq.Tensor, positions, column)


@lowering("loss", aten.nll_loss_forward.default)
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


@lowering("loss", aten.nll_loss_backward.default)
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


def _operands(trace: Trace, reduction: int, self: Tensor, target: Tensor) -> tuple[Value, Value]:
    """For a loss that compares each element with its target, and is then reduced."""
    trace.require_kernels()
    trace.insist(reduction in (_MEAN, _SUM), Reason.OPTION)
    trace.insist(self.dtype in FLOATS and target.dtype == self.dtype, Reason.DTYPE)
    trace.insist(self.rank > 0, Reason.RANK)
    trace.require_sizes(target, self.sizes)
    return Algebra(trace).widen(self), Algebra(trace).widen(target)


def _give_reduced(trace: Trace, reduction: int, losses: Value, dtype: torch.dtype) -> None:
    math = Algebra(trace)
    loss = math.cast(math.reduce("mean" if reduction == _MEAN else "sum", losses, range(losses.rank)), dtype)
    trace.evaluate(loss)
    trace.give(loss)


@lowering("loss", aten.mse_loss.default)
def mse_loss(trace: Trace, self: Tensor, target: Tensor, reduction: int) -> None:
    math = Algebra(trace)
    error = math.sub(*_operands(trace, reduction, self, target))
    _give_reduced(trace, reduction, math.mul(error, error), self.dtype)


@lowering("loss", aten.mse_loss_backward.default)
def mse_loss_backward(
    trace: Trace, grad_output: Tensor, self: Tensor, target: Tensor, reduction: int
) -> None:
    math = Algebra(trace)
    error = math.sub(*_operands(trace, reduction, self, target))
    trace.insist(grad_output.dtype == self.dtype, Reason.DTYPE)
    trace.require_sizes(grad_output, [])
    slope = 2.0 / self.numel if reduction == _MEAN else 2.0
    trace.give(math.cast(math.mul(error, slope, math.widen(grad_output)), self.dtype))


@lowering("loss", aten.binary_cross_entropy_with_logits.default)
def binary_cross_entropy_with_logits(
    trace: Trace,
    self: Tensor,
    target: Tensor,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    reduction: int,
) -> None:
    x, truth = _operands(trace, reduction, self, target)
    for each in filter(None, (weight, pos_weight)):
        trace.insist(each.dtype == self.dtype, Reason.DTYPE)
        trace.require(self.receives([each]), reason=Reason.SHAPES)
    math = Algebra(trace)
    tail = math.apply(aten.log1p.default, math.exp_of_negative(math.neg(math.apply(aten.abs.default, x))))
    log_sigmoid = math.sub(math.apply(aten.clamp_max.default, x, 0), tail)
    if pos_weight:
        log_sigmoid = math.mul(log_sigmoid, math.add(math.mul(math.sub(math.widen(pos_weight), 1), truth), 1))
    losses = math.sub(math.mul(math.add(math.neg(truth), 1), x), log_sigmoid)
    _give_reduced(trace, reduction, math.mul(losses, math.parameter(weight)), self.dtype)
