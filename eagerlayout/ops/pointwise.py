"""The pointwise ops, one row each. An expression does what ATen's GPU kernel does, in the same order."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..ir.program import HALVES
from ..lowering import table
from ..lowering.elementwise import ALL, BITS, FLOATS, INTEGERS, NUMBERS, Site, pointwise
from ..lowering.primitives import Role
from ..lowering.reasons import Reason
from ..lowering.strides import Strides
from ..lowering.symbols import Number, Value
from ..lowering.trace import Trace

aten = torch.ops.aten

NARROW = (False, False)
WIDE_ON_GPU = (True, False)
BOTH = ("self", "other")
# ATen uses the float32 nearest to 1 / 6 for float64 too.
_SIXTH = 0.1666666716337204

exact = partial(pointwise, exact=True)
predicate = partial(exact, dtypes=ALL, predicate=True, wide_scalars=NARROW)


def binary(name: str, expression: str | Callable[[Site], str], declare: Any = exact, **fields: Any) -> None:
    """The Tensor and Scalar overloads. The latter wraps its scalar, which then counts as an operand."""
    packet = getattr(aten, name)
    declare([packet.Tensor, packet.Scalar], expression, **{"order": BOTH, **fields})


def fix_if_one(name: str) -> Callable[[Trace, dict[str, Any]], None]:
    def special(trace: Trace, arguments: dict[str, Any]) -> None:
        if arguments[name] == 1:
            arguments[name] = arguments[name].type(1)

    return special


# Arithmetic.


def _sum(first: str, sign: str, second: str) -> Callable[[Site], str]:
    def expression(site: Site) -> str:
        if not isinstance(site.arguments["alpha"], Number) and site.arguments["alpha"] == 1:
            return f"{{{first}}} {sign} {{{second}}}"
        if site.dtype in INTEGERS:
            return f"{{{first}}} {sign} {{alpha}} * {{{second}}}"
        factor = "{alpha}" if sign == "+" else "rt.negate({alpha})"
        return f"tl.fma({factor}, {{{second}}}, {{{first}}})"

    return expression


_SUM: dict[str, Any] = {
    "dtypes": NUMBERS,
    "wide_scalars": WIDE_ON_GPU,
    "affine": {"self": "other", "other": "self"},
    "special": fix_if_one("alpha"),
}
binary("add", _sum("self", "+", "other"), role=Role.SUM, **_SUM)
binary("sub", _sum("self", "-", "other"), **_SUM)
binary("rsub", _sum("other", "-", "self"), order=("other", "self"), **_SUM)
binary(
    "mul",
    lambda site: "{self} & {other}" if site.dtype == torch.bool else "{self} * {other}",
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


binary("div", "rt.divide({self}, {other})", affine={"self": None}, special=_by_reciprocal)


def _whole_division(expression: str) -> Callable[[Site], str]:
    def guarded(site: Site) -> str:
        divisor = site.arguments["other"]
        if site.dtype in INTEGERS:
            # The CPU raises for a divisor of zero, and -1 can overflow.
            site.trace.insist(isinstance(divisor, Number), Reason.DIVISOR)
            site.trace.require(divisor != 0, divisor != -1, reason=Reason.NUMBER)
        return expression

    return guarded


def _rounded_division(site: Site) -> str:
    mode = site.arguments.get("rounding_mode", "floor")
    site.trace.insist(mode is not None, Reason.OPTION)
    if site.dtype in INTEGERS:
        return _whole_division(
            "rt.floor_divide({self}, {other})" if mode == "floor" else "{self} // {other}"
        )(site)
    # Half precision and scalar divisors each take paths of their own in ATen.
    site.trace.insist(site.dtype not in HALVES and isinstance(site.arguments["other"], Value), Reason.DTYPE)
    return (
        "rt.floor_divide({self}, {other})"
        if mode == "floor"
        else "libdevice.trunc(rt.divide({self}, {other}))"
    )


exact([aten.floor_divide.default, aten.div.Tensor_mode], _rounded_division, dtypes=NUMBERS)
binary("remainder", _whole_division("rt.remainder({self}, {other})"), dtypes=NUMBERS, wide_scalars=NARROW)
binary("fmod", _whole_division("rt.fmod({self}, {other})"), dtypes=NUMBERS, wide_scalars=NARROW)

exact(aten.neg.default, "rt.negate({self})", dtypes=NUMBERS, affine={"self": None})
exact(aten.abs.default, "tl.abs({self})", dtypes=NUMBERS - {torch.uint8})
exact([aten.sign.default, aten.sgn.default], "({self} > 0).to({self}.dtype) - ({self} < 0).to({self}.dtype)")
exact(aten.reciprocal.default, "rt.divide(1.0, {self})")
exact(aten.sqrt.default, "rt.sqrt({self})")
for _name, _function in (("floor", "floor"), ("ceil", "ceil"), ("trunc", "trunc"), ("round", "rint")):
    exact(getattr(aten, _name).default, f"libdevice.{_function}({{self}})")


def _addcmul(site: Site) -> str:
    if isinstance(site.arguments["value"], Number):
        return "tl.fma({value}, {tensor1} * {tensor2}, {self})"
    return "tl.fma({tensor1}, {tensor2}, {self})"


pointwise(
    aten.addcmul.default,
    _addcmul,
    affine={"self": "tensor1", "tensor1": "self", "tensor2": "self"},
    special=fix_if_one("value"),
)
pointwise(aten.addcdiv.default, "tl.fma({value}, rt.divide({tensor1}, {tensor2}), {self})")
pointwise(
    [aten.lerp.Scalar, aten.lerp.Tensor],
    "tl.where(tl.abs({weight}) < 0.5, tl.fma({weight}, {end} - {self}, {self}), "
    "tl.fma({self} - {end}, 1 - {weight}, {end}))",
)

_POWERS: dict[float, Callable[[Site], str]] = {
    2: lambda site: "{self} * {self}",
    1: lambda site: "{self}",
    3: lambda site: site.rounded("{self} * {self}") + " * {self}",
    0.5: lambda site: "rt.sqrt({self})",
    -0.5: lambda site: "libdevice.rsqrt({self})",
    -1: lambda site: "rt.divide(1.0, {self})",
    -2: lambda site: f"rt.divide(1.0, {site.rounded('{self} * {self}')})",
}


def _fix_exponent(trace: Trace, arguments: dict[str, Any]) -> None:
    trace.insist(arguments["self"].dtype in FLOATS, Reason.DTYPE)
    for exponent in _POWERS:
        if arguments["exponent"] == exponent:
            arguments["exponent"] = exponent
            return


def _power(site: Site) -> str:
    exponent = site.arguments["exponent"]
    return "libdevice.pow({self}, {exponent})" if isinstance(exponent, Number) else _POWERS[exponent](site)


pointwise(aten.pow.Tensor_Scalar, _power, wide_scalars=NARROW, special=_fix_exponent)

for _name in "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh erf erfc".split():
    pointwise(getattr(aten, _name).default, f"libdevice.{_name}({{self}})")
pointwise(aten.rsqrt.default, "libdevice.rsqrt({self})", role=Role.RSQRT)

# Comparisons and logic.

for _name, _symbol in (("eq", "=="), ("ne", "!="), ("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">=")):
    binary(
        _name, f"{{self}} {_symbol} {{other}}", predicate, dtypes=ALL if _name in ("eq", "ne") else NUMBERS
    )
for _name, _symbol in (("and", "&"), ("or", "|"), ("xor", "^")):
    binary(f"bitwise_{_name}", f"{{self}} {_symbol} {{other}}", dtypes=BITS)
    predicate(getattr(aten, f"logical_{_name}").default, f"({{self}} != 0) {_symbol} ({{other}} != 0)")
exact(
    aten.bitwise_not.default,
    lambda site: "{self} == 0" if site.dtype == torch.bool else "~{self}",
    dtypes=BITS,
)
predicate(aten.logical_not.default, "{self} == 0")
predicate(aten.isnan.default, "{self} != {self}")

# Selections.

exact(aten.where.self, "tl.where({condition}, {self}, {other})", dtypes=ALL)
exact(
    aten.masked_fill.Scalar,
    "tl.where({mask}, {value}, {self})",
    dtypes=ALL,
    wide_scalars=NARROW,
    strides=Strides.CONTIGUOUS,
)
exact(aten.maximum.default, "rt.maximum({self}, {other})", dtypes=NUMBERS)
exact(aten.minimum.default, "rt.minimum({self}, {other})", dtypes=NUMBERS)


def _clamp(low: str, high: str) -> Callable[[Site], str]:
    def expression(site: Site) -> str:
        text = "{self}"
        for name, function in ((low, "maximum"), (high, "minimum")):
            text = text if site.arguments.get(name) is None else f"rt.{function}({text}, {{{name}}})"
        return text

    return expression


def _ordered_bounds(trace: Trace, arguments: dict[str, Any]) -> None:
    trace.require(arguments["min_val"] <= arguments["max_val"], reason=Reason.NUMBER)


exact(
    [aten.clamp.default, aten.clamp_min.default, aten.clamp_max.default], _clamp("min", "max"), dtypes=NUMBERS
)
exact(aten.clamp.Tensor, _clamp("min", "max"), dtypes=NUMBERS)

# Activations, each with its backward.


def _sigmoid(site: Site, x: str, numerator: str = "1.0") -> str:
    # The fast instructions are good to about 22 bits, which a half-precision result cannot tell from 24.
    if site.dtype in HALVES:
        return f"({numerator} / (1 + tl.exp(-{x})))"
    return f"rt.divide({numerator}, 1 + libdevice.exp(-{x}))"


def _one_minus_square(x: str) -> str:
    return f"tl.fma(rt.negate({x}), {x}, 1.0)"


def _tanh_backward(site: Site) -> str:
    if site.dtype in HALVES:
        return "{grad_output} * " + site.rounded("1 - " + site.rounded("{output} * {output}"))
    return "{grad_output} * " + _one_minus_square("{output}")


def _gelu_tanh(site: Site) -> tuple[str, str]:
    """The hyperbolic tangent in GELU's approximation, and the derivative of its argument."""
    beta, kappa = site.literal(math.sqrt(2 / math.pi)), 0.044715
    inner = f"{beta} * tl.fma({site.literal(kappa)}, {{self}} * {{self}} * {{self}}, {{self}})"
    return f"libdevice.tanh({inner})", f"{beta} * (1 + {site.literal(3 * kappa)} * ({{self}} * {{self}}))"


def _one_plus_erf(site: Site) -> str:
    # Adding one leaves only the absolute error, which a half-precision result cannot show.
    erf = "rt.coarse_erf" if site.dtype in HALVES else "libdevice.erf"
    return f"(1 + {erf}({{self}} * {site.literal(math.sqrt(0.5))}))"


def _gelu(site: Site) -> str:
    if site.arguments["approximate"] == "tanh":
        return f"0.5 * {{self}} * (1 + {_gelu_tanh(site)[0]})"
    return f"{{self}} * 0.5 * {_one_plus_erf(site)}"


def _gelu_backward(site: Site) -> str:
    if site.arguments["approximate"] == "tanh":
        tanh, slope = _gelu_tanh(site)
        return (
            f"{{grad_output}} * (0.5 * (1 + {tanh}) + 0.5 * {{self}} * {_one_minus_square(tanh)} * ({slope}))"
        )
    exp = "tl.exp" if site.dtype in HALVES else "libdevice.exp"
    cdf = f"0.5 * {_one_plus_erf(site)}"
    pdf = f"{exp}(-0.5 * {{self}} * {{self}}) * {site.literal(1 / math.sqrt(2 * math.pi))}"
    return f"{{grad_output}} * tl.fma({{self}}, {pdf}, {cdf})"


def _silu_backward(site: Site) -> str:
    sigmoid = _sigmoid(site, "{self}")
    return f"{{grad_output}} * {sigmoid} * tl.fma({{self}}, 1 - {sigmoid}, 1.0)"


def _relu6(site: Site, x: str) -> str:
    sixth = f"* {site.literal(_SIXTH)}" if site.on_gpu else "/ 6"
    return f"{x}rt.minimum(rt.maximum({{self}} + 3, 0.0), 6.0) {sixth}"


def _elu_backward(site: Site) -> str:
    if site.arguments["is_result"]:
        site.trace.require(site.arguments["alpha"] >= 0, reason=Reason.INVALID)
        negative = "{grad_output} * {input_scale} * ({self_or_result} + {alpha} * {scale})"
    else:
        growth = "libdevice.exp({self_or_result} * {input_scale})"
        negative = "{grad_output} * {input_scale} * ({alpha} * {scale}) * " + growth
    return f"tl.where({{self_or_result}} <= 0, {negative}, {{grad_output}} * {{scale}})"


def _leaky_relu_backward(site: Site) -> str:
    if site.arguments["self_is_result"]:
        site.trace.require(site.arguments["negative_slope"] >= 0, reason=Reason.INVALID)
    return "tl.where({self} > 0, {grad_output}, {grad_output} * {negative_slope})"


def _dropout_backward(site: Site) -> str:
    site.trace.insist(site.on_gpu, Reason.GPU_ONLY)
    site.trace.insist(site.arguments["grad_output"].dtype in FLOATS, Reason.DTYPE)
    return "{grad_output} * {mask}.to({grad_output}.dtype) * {scale}"


_SOFTPLUS = "libdevice.tanh(libdevice.log1p(libdevice.exp({self})))"

exact(aten.relu.default, "rt.maximum({self}, 0)", dtypes=NUMBERS, role=Role.RELU)
exact(aten.threshold.default, "tl.where({self} <= {threshold}, {value}, {self})", wide_scalars=(False, True))
exact(
    aten.threshold_backward.default,
    "tl.where({self} <= {threshold}, 0, {grad_output})",
    wide_scalars=(False, True),
    order=("self", "grad_output"),
)
exact(
    aten.hardtanh.default,
    _clamp("min_val", "max_val"),
    strides=Strides.PRESERVED,
    role=Role.HARDTANH,
    special=_ordered_bounds,
)
exact(
    aten.hardtanh_backward.default,
    "tl.where(({self} <= {min_val}) | ({self} >= {max_val}), 0, {grad_output})",
)
exact(aten.leaky_relu.default, "tl.where({self} > 0, {self}, {self} * {negative_slope})")
exact(aten.leaky_relu_backward.default, _leaky_relu_backward, order=("self", "grad_output"))
pointwise(aten.sigmoid.default, lambda site: _sigmoid(site, "{self}"))
pointwise(
    aten.sigmoid_backward.default,
    lambda site: site.rounded("{grad_output} * " + site.rounded("1 - {output}")) + " * {output}",
)
pointwise(aten.tanh_backward.default, _tanh_backward)
pointwise(aten.silu.default, lambda site: _sigmoid(site, "{self}", "{self}"))
pointwise(aten.silu_backward.default, _silu_backward)
pointwise(aten.gelu.default, _gelu)
pointwise(aten.gelu_backward.default, _gelu_backward)
pointwise(aten.hardsigmoid.default, lambda site: _relu6(site, ""))
pointwise(
    aten.hardsigmoid_backward.default,
    lambda site: f"tl.where(({{self}} > -3) & ({{self}} < 3), {{grad_output}} * {site.literal(_SIXTH)}, 0)",
)
pointwise(aten.hardswish.default, lambda site: _relu6(site, "{self} * "))
pointwise(
    aten.hardswish_backward.default,
    "tl.where({self} <= -3, 0, tl.where({self} < 3, {grad_output} * ({self} / 3 + 0.5), {grad_output}))",
)
pointwise(
    aten.elu.default,
    "tl.where({self} > 0, {self} * {scale}, libdevice.expm1({self} * {input_scale}) * ({alpha} * {scale}))",
)
pointwise(aten.elu_backward.default, _elu_backward)
pointwise(
    aten.softplus.default,
    "tl.where({self} * {beta} > {threshold}, {self}, "
    "rt.divide(libdevice.log1p(libdevice.exp({self} * {beta})), {beta}))",
)
pointwise(
    aten.softplus_backward.default,
    lambda site: (
        f"tl.where({{self}} * {{beta}} > {{threshold}}, {{grad_output}}, "
        f"{_sigmoid(site, '({self} * {beta})', '{grad_output}')})"
    ),
)
pointwise(aten.mish.default, f"{{self}} * {_SOFTPLUS}")
pointwise(
    aten.mish_backward.default,
    lambda site: (
        f"{{grad_output}} * ({_SOFTPLUS} + {{self}} * {_sigmoid(site, '{self}')}"
        f" * (1 - {_SOFTPLUS} * {_SOFTPLUS}))"
    ),
)
exact(
    aten.native_dropout_backward.default, _dropout_backward, strides=Strides.SUGGESTED, order=("grad_output",)
)
