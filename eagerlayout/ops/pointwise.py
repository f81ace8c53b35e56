"""The pointwise ops, one row each. A formula does what ATen's GPU kernel does, in the same order."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..ir.program import HALVES
from ..ir.scalar import Expression, Term
from ..ir.scalar import Function as F
from ..lowering import table
from ..lowering.elementwise import ALL, BITS, FLOATS, INTEGERS, NUMBERS, Formula, Site, pointwise
from ..lowering.primitives import Role
from ..lowering.reasons import Reason
from ..lowering.strides import Strides
from ..lowering.symbols import Number, Value
from ..lowering.trace import Trace

aten = torch.ops.aten

NARROW = (False, False)
WIDE_ON_GPU = (True, False)
BOTH = ("self", "other")

exact = partial(pointwise, exact=True)
predicate = partial(exact, dtypes=ALL, predicate=True, wide_scalars=NARROW)


def binary(name: str, formula: Formula, declare: Any = exact, **fields: Any) -> None:
    """The Tensor and Scalar overloads. The latter wraps its scalar, which then counts as an operand."""
    packet = getattr(aten, name)
    declare([packet.Tensor, packet.Scalar], formula, **{"order": BOTH, **fields})


def of_self(function: F) -> Formula:
    return lambda self: function(self)


def of_both(function: F) -> Formula:
    return lambda self, other: function(self, other)


def fix_if_one(name: str) -> Callable[[Trace, dict[str, Any]], None]:
    def special(trace: Trace, arguments: dict[str, Any]) -> None:
        if isinstance(arguments[name], Number) and arguments[name] == 1:
            arguments[name] = arguments[name].type(1)

    return special


# Arithmetic.


def _add_multiple(site: Site, self: Expression, other: Expression, alpha: Term) -> Expression:
    # In half precision, the CPU's kernel rounds the product in the last elements of a loop only.
    site.trace.insist(not (site.in_cpp and site.dtype in HALVES), Reason.CPU_ROUNDING)
    return self + alpha * other if site.dtype in INTEGERS else F.FMA(alpha, other, self)


def _add(site: Site, self: Expression, other: Expression, alpha: Term) -> Expression:
    return self + other if alpha == 1 else _add_multiple(site, self, other, alpha)


def _subtract(site: Site, self: Expression, other: Expression, alpha: Term) -> Expression:
    if alpha == 1:
        return self - other
    return self - alpha * other if site.dtype in INTEGERS else _add_multiple(site, self, other, -alpha)


_SUM: dict[str, Any] = {
    "dtypes": NUMBERS,
    "wide_scalars": WIDE_ON_GPU,
    "affine": {"self": "other", "other": "self"},
    "special": fix_if_one("alpha"),
}
binary("add", _add, role=Role.SUM, **_SUM)
binary("sub", _subtract, **_SUM)
binary("rsub", lambda site, self, other, alpha: _subtract(site, other, self, alpha), order=BOTH[::-1], **_SUM)
binary(
    "mul",
    lambda site, self, other: self & other if site.dtype == torch.bool else self * other,
    dtypes=ALL,
    affine={"self": None, "other": None},
)


def _by_reciprocal(trace: Trace, arguments: dict[str, Any]) -> table.Op | None:
    """The GPU kernel multiplies by a scalar's reciprocal."""
    divisor = arguments["other"]
    if not trace.target.on_gpu or not isinstance(divisor, Number):
        return None
    trace.insist(
        (arguments["self"].dtype in FLOATS and arguments["self"].rank > 0) or divisor.tensor_dtype is None,
        Reason.DTYPE,
    )
    arguments["other"] = 1.0 / divisor
    return aten.mul.Tensor


binary("div", of_both(F.DIVIDE), affine={"self": None}, special=_by_reciprocal)


def _whole_division(function: F, site: Site, self: Expression, other: Expression) -> Expression:
    divisor = site.arguments["other"]
    if site.dtype in INTEGERS:
        # The CPU raises for a divisor of zero, and -1 can overflow.
        site.trace.insist(isinstance(divisor, Number), Reason.DIVISOR)
        site.trace.require(divisor != 0, divisor != -1, reason=Reason.NUMBER)
    return function(self, other)


def _rounded_division(
    site: Site, self: Expression, other: Expression, rounding_mode: str | None = "floor"
) -> Expression:
    site.trace.insist(rounding_mode is not None, Reason.OPTION)
    floors = rounding_mode == "floor"
    if site.dtype in INTEGERS:
        return _whole_division(F.FLOOR_DIVIDE if floors else F.INTEGER_DIVIDE, site, self, other)
    # Half precision and scalar divisors each take paths of their own in ATen.
    site.trace.insist(site.dtype not in HALVES and isinstance(site.arguments["other"], Value), Reason.DTYPE)
    return F.FLOOR_DIVIDE(self, other) if floors else F.TRUNC(self / other)


_DIVISION: dict[str, Any] = {"dtypes": NUMBERS, "stock_on_cpu": FLOATS}
exact([aten.floor_divide.default, aten.div.Tensor_mode], _rounded_division, **_DIVISION)
binary("remainder", partial(_whole_division, F.REMAINDER), wide_scalars=NARROW, **_DIVISION)
binary("fmod", partial(_whole_division, F.FMOD), wide_scalars=NARROW, **_DIVISION)

exact(aten.neg.default, of_self(F.NEGATE), dtypes=NUMBERS, affine={"self": None})
exact(aten.abs.default, of_self(F.ABS), dtypes=NUMBERS - {torch.uint8})
exact([aten.sign.default, aten.sgn.default], lambda self: F.AS_NUMBER(self > 0) - F.AS_NUMBER(self < 0))
exact(aten.reciprocal.default, lambda self: 1.0 / self)
# MKL's square root is not correctly rounded.
exact(aten.sqrt.default, of_self(F.SQRT), stock_on_cpu=FLOATS)
for _name, _function in (("floor", F.FLOOR), ("ceil", F.CEIL), ("trunc", F.TRUNC), ("round", F.RINT)):
    exact(getattr(aten, _name).default, of_self(_function))

pointwise(
    aten.addcmul.default,
    lambda self, tensor1, tensor2, value: (
        F.FMA(tensor1, tensor2, self) if value == 1 else F.FMA(value, tensor1 * tensor2, self)
    ),
    affine={"self": "tensor1", "tensor1": "self", "tensor2": "self"},
    special=fix_if_one("value"),
)
pointwise(aten.addcdiv.default, lambda self, tensor1, tensor2, value: F.FMA(value, tensor1 / tensor2, self))
pointwise(
    [aten.lerp.Scalar, aten.lerp.Tensor],
    lambda self, end, weight: F.WHERE(
        F.ABS(weight) < 0.5, F.FMA(weight, end - self, self), F.FMA(self - end, 1 - weight, end)
    ),
)

_POWERS: dict[Term, Callable[[Site, Expression], Expression]] = {
    2: lambda site, x: x * x,
    1: lambda site, x: x,
    3: lambda site, x: site.rounded(x * x) * x,
    0.5: lambda site, x: F.SQRT(x),
    -0.5: lambda site, x: F.RSQRT(x),
    -1: lambda site, x: 1.0 / x,
    -2: lambda site, x: 1.0 / site.rounded(x * x),
}


def _fix_exponent(trace: Trace, arguments: dict[str, Any]) -> None:
    trace.insist(arguments["self"].dtype in FLOATS, Reason.DTYPE)
    for exponent in _POWERS:
        if arguments["exponent"] == exponent:
            arguments["exponent"] = exponent
            return


pointwise(
    aten.pow.Tensor_Scalar,
    lambda site, self, exponent: (
        _POWERS[exponent](site, self) if exponent in _POWERS else F.POW(self, exponent)
    ),
    wide_scalars=NARROW,
    special=_fix_exponent,
)

for _name in "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh erf erfc".split():
    pointwise(getattr(aten, _name).default, of_self(F[_name.upper()]))
pointwise(aten.rsqrt.default, of_self(F.RSQRT), role=Role.RSQRT)

# Comparisons and logic.

_ORDERINGS = {"lt": F.LESS, "le": F.LESS_OR_EQUAL, "gt": F.GREATER, "ge": F.GREATER_OR_EQUAL}


def _logical(function: F, self: Expression, other: Expression) -> Expression:
    return function(F.UNEQUAL(self, 0), F.UNEQUAL(other, 0))


binary("eq", of_both(F.EQUAL), predicate)
binary("ne", of_both(F.UNEQUAL), predicate)
for _name, _function in _ORDERINGS.items():
    binary(_name, of_both(_function), predicate, dtypes=NUMBERS)
for _name in ("and", "or", "xor"):
    binary(f"bitwise_{_name}", of_both(F[_name.upper()]), dtypes=BITS)
    predicate(getattr(aten, f"logical_{_name}").default, partial(_logical, F[_name.upper()]))
exact(
    aten.bitwise_not.default,
    lambda site, self: F.EQUAL(self, 0) if site.dtype == torch.bool else ~self,
    dtypes=BITS,
)
predicate(aten.logical_not.default, lambda self: F.EQUAL(self, 0))
predicate(aten.isnan.default, lambda self: F.UNEQUAL(self, self))

# Selections.


def clamp(self: Expression, min: Term | None = None, max: Term | None = None) -> Expression:
    raised = self if min is None else F.MAXIMUM(self, min)
    return raised if max is None else F.MINIMUM(raised, max)


exact(aten.where.self, lambda condition, self, other: F.WHERE(condition, self, other), dtypes=ALL)
exact(
    aten.masked_fill.Scalar,
    lambda self, mask, value: F.WHERE(mask, value, self),
    dtypes=ALL,
    wide_scalars=NARROW,
    strides=Strides.CONTIGUOUS,
)
exact(aten.maximum.default, of_both(F.MAXIMUM), dtypes=NUMBERS, varies_on_cpu=True)
exact(aten.minimum.default, of_both(F.MINIMUM), dtypes=NUMBERS, varies_on_cpu=True)
exact([aten.clamp.default, aten.clamp_min.default, aten.clamp_max.default], clamp, dtypes=NUMBERS)
exact(aten.clamp.Tensor, clamp, dtypes=NUMBERS, varies_on_cpu=True)
