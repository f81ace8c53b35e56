"""The activations that are no pointwise row: PReLU has two gradients, and GLU halves its input."""

from __future__ import annotations

import torch

from ..lowering.elementwise import FLOATS
from ..lowering.reasons import Reason
from ..lowering.strides import Strides
from ..lowering.symbols import Scalar, Tensor, Value
from ..lowering.table import lowering
from ..lowering.trace import Trace
from .algebra import Algebra
from .copies import wrap_dim

aten = torch.ops.aten


def _is_positive(trace: Trace, self: Tensor, weight: Tensor) -> Value:
    trace.require_kernels(exact=True)
    trace.insist(self.dtype in FLOATS and weight.dtype == self.dtype, Reason.DTYPE)
    trace.require(self.receives([weight]), reason=Reason.SHAPES)
    return Algebra(trace).apply(aten.gt.Scalar, trace.value(self), 0)


@lowering("activation", aten._prelu_kernel.default)
def prelu(trace: Trace, self: Tensor, weight: Tensor) -> None:
    positive, math = _is_positive(trace, self, weight), Algebra(trace)
    x = trace.value(self)
    trace.give(math.where(positive, x, math.mul(x, trace.value(weight))), Strides.PRESERVED, self)


@lowering("activation", aten._prelu_kernel_backward.default)
def prelu_backward(trace: Trace, grad_output: Tensor, self: Tensor, weight: Tensor) -> None:
    positive, math = _is_positive(trace, self, weight), Algebra(trace)
    trace.insist(grad_output.dtype == self.dtype, Reason.DTYPE)
    trace.require_sizes(grad_output, self.sizes)
    grad, negative = trace.value(grad_output), math.apply(aten.logical_not.default, positive)
    for gradient in (
        math.where(positive, grad, math.mul(grad, trace.value(weight))),
        math.where(negative, math.mul(grad, trace.value(self)), 0),
    ):
        trace.give(gradient, Strides.ITERATOR, self, weight, grad_output)


def _halves(trace: Trace, self: Tensor, dim: int) -> tuple[Value, Value, list[Scalar]]:
    """The values, the gates after their sigmoid, and the sizes of each."""
    trace.require_kernels()
    trace.insist(self.dtype in FLOATS, Reason.DTYPE)
    sizes = self.sizes
    sizes[dim] //= 2
    trace.require(sizes[dim] * 2 == self.size(dim), reason=Reason.INVALID)
    trace.require(self.is_contiguous(), reason=Reason.NOT_ROW_MAJOR)
    # Eager's stride for a dimension of one follows the input's, which may be anything.
    trace.require(*(size > 1 for size in sizes), reason=Reason.FORMAT)
    strides: list[Scalar] = [1]
    for size in reversed(self.sizes[1:]):
        strides.insert(0, strides[0] * size)
    math = Algebra(trace)
    values, gates = (
        trace.view(math.widen(self), sizes, strides, at) for at in (0, sizes[dim] * strides[dim])
    )
    return values, math.apply(aten.sigmoid.default, gates), [*sizes]


@lowering("activation", aten.glu.default)
def glu(trace: Trace, self: Tensor, dim: int) -> None:
    values, gates, _ = _halves(trace, self, wrap_dim(trace, dim, self.rank))
    math = Algebra(trace)
    trace.give(math.cast(math.mul(values, gates), self.dtype))


@lowering("activation", aten.glu_backward.default)
def glu_backward(trace: Trace, grad_output: Tensor, self: Tensor, dim: int) -> None:
    dim = wrap_dim(trace, dim, self.rank)
    values, gates, sizes = _halves(trace, self, dim)
    trace.insist(grad_output.dtype == self.dtype, Reason.DTYPE)
    trace.require_sizes(grad_output, sizes)
    math = Algebra(trace)
    gated = math.mul(math.widen(grad_output), gates)
    halves = (gated, math.mul(gated, values, math.add(math.neg(gates), 1)))
    trace.give(trace.concat([math.cast(half, self.dtype) for half in halves], dim))
