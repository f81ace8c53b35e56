"""The `_foreach_*` ops. Each lowering is for one element of the lists: see csrc/ops/foreach.h."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..ir.program import HALVES, widened
from ..lowering import table
from ..lowering.elementwise import FLOATS, POINTWISE, require_representable, value_of_call
from ..lowering.reasons import Reason
from ..lowering.strides import Strides
from ..lowering.symbols import Number, Tensor, Value
from ..lowering.trace import Trace
from .algebra import Algebra
from .reductions import norm_of

aten = torch.ops.aten

# Takes a trace and the op's arguments, in order.
Make = Callable[..., Value]


def _as(op: table.Op) -> Make:
    """The ordinary op, which eager's CPU kernel calls, and whose rounding its GPU kernel has."""

    def make(trace: Trace, *arguments: Any) -> Value:
        named = {each.name: each.default_value for each in op._schema.arguments}
        named.update(zip(list(named), arguments, strict=False))
        return value_of_call(trace, POINTWISE[op], named)

    return make


def _operands(trace: Trace, self: Tensor, other: Tensor | Number) -> tuple[Value, Value]:
    """Both in the precision that the GPU's kernel computes in."""
    if isinstance(other, Tensor):
        return Algebra(trace).widen(self), Algebra(trace).widen(other)
    require_representable(trace, other, self.dtype)
    return Algebra(trace).widen(self), trace.constant(other, [], widened(self.dtype))


def _divide_by_list_item(trace: Trace, self: Tensor, scalar: Number) -> Value:
    """With a list of scalars, the GPU's kernel does not multiply by their reciprocals."""
    if not trace.target.on_gpu:
        return _as(aten.div.Scalar)(trace, self, scalar)
    math = Algebra(trace)
    return math.cast(math.apply(aten.div.Tensor, *_operands(trace, self, scalar)), self.dtype)


def _bound(
    beyond: table.Op,
    with_scalar: table.Op,
    with_tensor: table.Op,
    trace: Trace,
    self: Tensor,
    other: Tensor | Number,
) -> Value:
    if not trace.target.on_gpu:
        return _as(with_tensor if isinstance(other, Tensor) else with_scalar)(trace, self, other)
    # This differs from the ordinary op's for zeros of opposite signs.
    math = Algebra(trace)
    own, limit = _operands(trace, self, other)
    stays = math.apply(
        aten.logical_or.default, math.apply(aten.isnan.default, own), math.apply(beyond, own, limit)
    )
    return math.cast(math.where(stays, own, limit), self.dtype)


def _lower(make: Make, trace: Trace, /, **arguments: Any) -> None:
    trace.require_kernels(exact=True)
    self = arguments["self"]
    tensors = [each for each in arguments.values() if isinstance(each, Tensor)]
    trace.insist(self.dtype in FLOATS and not self.on_host, Reason.DTYPE)
    if trace.op._overloadname == "Tensor":
        trace.insist(tensors[1].rank == 0 and tensors[1].dtype in FLOATS, Reason.INVALID)

    def value() -> Value:
        result = make(trace, *arguments.values())
        trace.insist(result.dtype == self.dtype, Reason.DTYPE)
        return result

    if trace.op._schema.is_mutable:
        # The CPU's half-precision `mul_` rounds a scalar first.
        rounds_scalar = trace.op._opname == "_foreach_mul_" and len(tensors) == 1 and self.dtype in HALVES
        trace.insist(trace.target.on_gpu or not rounds_scalar, Reason.CPU_ROUNDING)
        trace.require(*(self.is_separate_from(other) for other in tensors[1:]), reason=Reason.OVERLAP)
        trace.assign(self, value)
        trace.give_back(self)
    elif trace.target.on_gpu:
        trace.give(value(), Strides.PRESERVED, self)
    else:
        takes_number = trace.op._opname in _WRAP_THEIR_SCALARS and len(tensors) == 1
        trace.give(value(), Strides.ITERATOR, *tensors, *[None] * takes_number)


def _foreach(name: str, **overloads: Make) -> None:
    for packet in (getattr(aten, f"_foreach_{name}"), getattr(aten, f"_foreach_{name}_")):
        for overload, make in overloads.items():
            table.add_row(getattr(packet, overload), "foreach", partial(_lower, make))


_WRAP_THEIR_SCALARS = [f"_foreach_{name}" for name in ("add", "sub", "mul", "div")]

for _name in ("add", "sub", "mul", "div"):
    _by_tensor, _by_scalar = _as(getattr(aten, _name).Tensor), _as(getattr(aten, _name).Scalar)
    _by_item = _divide_by_list_item if _name == "div" else _by_scalar
    _foreach(_name, List=_by_tensor, Scalar=_by_scalar, ScalarList=_by_item)
    if _name in ("mul", "div"):
        _foreach(_name, Tensor=_by_tensor)
for _name in ("addcmul", "addcdiv"):
    _foreach(_name, Scalar=_as(getattr(aten, _name).default), ScalarList=_as(getattr(aten, _name).default))
_foreach("lerp", List=_as(aten.lerp.Tensor), Scalar=_as(aten.lerp.Scalar), ScalarList=_as(aten.lerp.Scalar))
for _name in ("abs", "exp", "log", "neg", "reciprocal", "rsqrt", "sign", "sqrt"):
    _foreach(_name, default=_as(getattr(aten, _name).default))
for _names, _make in (
    (("clamp_min", "maximum"), partial(_bound, aten.gt.Tensor, aten.clamp_min.default, aten.maximum.default)),
    (("clamp_max", "minimum"), partial(_bound, aten.lt.Tensor, aten.clamp_max.default, aten.minimum.default)),
):
    for _name in _names:
        _foreach(_name, List=_make, Scalar=_make, ScalarList=_make)


@table.lowering("foreach", aten._foreach_norm.Scalar)
def norm(trace: Trace, self: Tensor, ord: Number, dtype: torch.dtype | None) -> None:
    trace.require_kernels()
    trace.give(norm_of(trace, self, ord, range(self.rank), False, dtype))
