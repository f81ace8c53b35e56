"""Losses. Cross entropy is a log-softmax and then the negative log likelihood."""

from __future__ import annotations

import torch

from ..ir.program import HALVES, widened
from ..lowering.elementwise import FLOATS
from ..lowering.reasons import Reason
from ..lowering.strides import Strides
from ..lowering.symbols import Number, Scalar, Tensor, Value
from ..lowering.table import lowering
from ..lowering.trace import Trace
from .algebra import Algebra
from .indexing import in_range

aten = torch.ops.aten

_NONE, _MEAN, _SUM = range(3)
# The least denominator in the gradient of a binary cross entropy, which ATen writes as a float32.
_FLOAT32_EPSILON = 9.999999960041972e-13


def _require_classes(
    trace: Trace, scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> list[Scalar]:
    """Returns the shape of the scores, with one class."""
    trace.require_kernels()
    trace.insist(reduction in (_NONE, _MEAN, _SUM), Reason.INVALID)
    trace.insist(scores.rank == (4 if "2d" in trace.op._opname else 2), Reason.RANK)
    trace.insist(scores.dtype in FLOATS and target.dtype == torch.int64, Reason.DTYPE)
    batch, classes, *space = scores.sizes
    trace.require_sizes(target, [batch, *space])
    trace.require(classes < 2**31, reason=Reason.TOO_LARGE)
    if weight:
        trace.insist(weight.dtype == scores.dtype, Reason.DTYPE)
        trace.require_sizes(weight, [classes])
    return [batch, 1, *space]


def _weights(trace: Trace, weight: Tensor, classes: Value, target: Tensor) -> Value:
    """Each target's weight, in the weights' dtype."""
    return trace.reshape(
        trace.gather(trace.value(weight), 0, trace.reshape(classes, [target.numel])), target.sizes
    )


@lowering("loss", aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def nll_loss(
    trace: Trace, self: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: Number
) -> None:
    """Gathers from the pending log-probabilities, which are then never stored."""
    one_class = _require_classes(trace, self, target, weight, reduction)
    trace.require(self.is_pending(), reason=Reason.NO_GAIN)
    math = Algebra(trace)
    classes, valid = in_range(trace, target, trace.value(target), self.size(1), ignored=ignore_index)
    picked = trace.gather(trace.value(self), 1, trace.reshape(classes, one_class))
    trace.evaluate(picked)
    losses = math.neg(trace.reshape(picked, target.sizes))
    counted = math.apply(aten.ne.Scalar, trace.value(target), ignore_index)
    counts = counted
    if weight:
        weights = _weights(trace, weight, classes, target)
        losses, counts = math.mul(losses, weights), math.where(counted, weights, 0)
    losses = math.where(counted, losses, 0)
    if reduction == _NONE:
        results, totals = [losses, trace.constant(0, [], self.dtype)], []
    else:
        loss, count = (
            math.reduce("sum", math.cast(each, widened(self.dtype)), range(target.rank))
            for each in (losses, counts)
        )
        loss = math.apply(aten.div.Tensor, loss, count) if reduction == _MEAN else loss
        results = totals = [math.cast(loss, self.dtype), math.cast(count, self.dtype)]
    if totals:
        trace.evaluate(*totals, *filter(None, [valid]))
    if valid:
        trace.assert_on_device(valid, "a target is out of range")
    for result in results:
        trace.give(result)


@lowering("loss", aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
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
    one_class = _require_classes(trace, self, target, weight, reduction)
    trace.insist(
        grad_output.dtype == total_weight.dtype == self.dtype and total_weight.rank == 0, Reason.DTYPE
    )
    trace.require_sizes(grad_output, target.sizes if reduction == _NONE else [])
    # The 2d kernel lays the gradient out as the scores, and raises an error unless that is contiguous.
    follows_scores = self.rank == 4
    if follows_scores:
        trace.require(self.is_contiguous(), reason=Reason.STRIDES)
    math = Algebra(trace)
    # On a GPU, the forward pass has checked them.
    classes, _ = in_range(trace, target, trace.value(target), self.size(1), ignored=ignore_index)
    grad = trace.value(grad_output)
    if reduction == _MEAN:
        grad = math.apply(aten.div.Tensor, grad, trace.value(total_weight))
    grad = math.mul(math.neg(grad), None if weight is None else _weights(trace, weight, classes, target))
    by_target = math.where(math.apply(aten.ne.Scalar, trace.value(target), ignore_index), grad, 0)
    positions = math.along(math.cast(trace.arange(self.size(1)), torch.int32), self.size(1), 1, self.rank)
    picks = math.apply(aten.eq.Tensor, positions, math.cast(trace.reshape(classes, one_class), torch.int32))
    spread = math.where(picks, trace.reshape(by_target, one_class), 0)
    if follows_scores:
        trace.give(spread, Strides.PRESERVED, self)
    else:
        trace.give(spread)


def _operands(trace: Trace, reduction: int, self: Tensor, target: Tensor) -> tuple[Value, Value]:
    """For a loss that compares each element with its target, and is then reduced."""
    trace.require_kernels()
    trace.insist(reduction in (_MEAN, _SUM), Reason.OPTION)
    trace.insist(self.dtype in FLOATS and target.dtype == self.dtype, Reason.DTYPE)
    trace.insist(self.rank > 0, Reason.RANK)
    trace.require_sizes(target, self.sizes)
    return Algebra(trace).widen(self), Algebra(trace).widen(target)


def _give_reduced(trace: Trace, reduction: int, losses: Value, dtype: torch.dtype, *others: Value) -> None:
    math = Algebra(trace)
    loss = math.cast(math.reduce("mean" if reduction == _MEAN else "sum", losses, range(losses.rank)), dtype)
    trace.evaluate(loss, *others)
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


def _probabilities(
    trace: Trace, reduction: int, self: Tensor, target: Tensor, weight: Tensor | None
) -> tuple[Value, Value]:
    # The CPU's kernel raises an error for a value outside [0, 1], where the GPU's asserts.
    trace.insist(trace.target.on_gpu, Reason.GPU_ONLY)
    if weight:
        trace.insist(weight.dtype == self.dtype, Reason.DTYPE)
        trace.require(self.receives([weight]), reason=Reason.SHAPES)
    return _operands(trace, reduction, self, target)


@lowering("loss", aten.binary_cross_entropy.default)
def binary_cross_entropy(
    trace: Trace, self: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> None:
    p, truth = _probabilities(trace, reduction, self, target, weight)
    math = Algebra(trace)
    hit, miss = (
        math.apply(aten.clamp_min.default, each, -100)
        for each in (math.apply(aten.log.default, p), math.apply(aten.log1p.default, math.neg(p)))
    )
    losses = math.sub(math.mul(math.sub(truth, 1), miss), math.mul(truth, hit))
    is_bad = [
        math.apply(aten.ne.Tensor, math.apply(aten.clamp.default, each, 0, 1), each) for each in (p, truth)
    ]
    bad = math.reduce("sum", math.apply(aten.logical_or.default, *is_bad), range(self.rank))
    valid = math.apply(aten.logical_not.default, bad)
    _give_reduced(trace, reduction, math.mul(losses, math.parameter(weight)), self.dtype, valid)
    trace.assert_on_device(valid, "a probability is not between 0 and 1")


@lowering("loss", aten.binary_cross_entropy_backward.default)
def binary_cross_entropy_backward(
    trace: Trace, grad_output: Tensor, self: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> None:
    p, truth = _probabilities(trace, reduction, self, target, weight)
    trace.insist(grad_output.dtype == self.dtype and self.dtype not in HALVES, Reason.DTYPE)
    trace.require_sizes(grad_output, [])
    math = Algebra(trace)
    variance = math.apply(
        aten.clamp_min.default, math.mul(math.add(math.neg(p), 1), p), trace.number(_FLOAT32_EPSILON)
    )
    grad = math.apply(aten.div.Tensor, math.mul(math.sub(p, truth), trace.value(grad_output)), variance)
    share = 1.0 / self.numel if reduction == _MEAN else None
    trace.give(math.mul(grad, math.parameter(weight), share), Strides.PRESERVED, self)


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
