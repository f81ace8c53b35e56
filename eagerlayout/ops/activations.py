"""The activations, each with its backward. These are pointwise rows, as in pointwise.py."""

from __future__ import annotations

import math
from typing import Any

import torch

from ..ir.program import HALVES
from ..ir.scalar import Expression, Term
from ..ir.scalar import Function as F
from ..lowering.elementwise import FLOATS, NUMBERS, Site, pointwise
from ..lowering.primitives import Role
from ..lowering.reasons import Reason
from ..lowering.strides import Strides
from ..lowering.trace import Trace
from .pointwise import clamp, exact

aten = torch.ops.aten

# ATen uses the float32 nearest to 1 / 6 for float64 too.
_SIXTH = 0.1666666716337204

# Piecewise linear.


def _ordered_bounds(trace: Trace, arguments: dict[str, Any]) -> None:
    trace.require(arguments["min_val"] <= arguments["max_val"], reason=Reason.NUMBER)


def _hardtanh_backward(
    site: Site, grad_output: Expression, self: Expression, min_val: Term, max_val: Term
) -> Expression:
    # The two differ for a NaN.
    if site.in_cpp:
        return F.WHERE((self > min_val) & (self < max_val), grad_output, 0)
    return F.WHERE((self <= min_val) | (self >= max_val), 0, grad_output)


def _leaky_relu_backward(
    site: Site, grad_output: Expression, self: Expression, negative_slope: Term, self_is_result: bool
) -> Expression:
    if self_is_result:
        site.trace.require(site.arguments["negative_slope"] >= 0, reason=Reason.INVALID)
    return F.WHERE(self > 0, grad_output, grad_output * negative_slope)


def _sixth_of(site: Site, x: Expression) -> Expression:
    return x * _SIXTH if site.on_gpu else F.FAST_DIVIDE(x, 6)


def _dropout_backward(site: Site, grad_output: Expression, mask: Expression, scale: Term) -> Expression:
    site.trace.insist(site.on_gpu, Reason.GPU_ONLY)
    site.trace.insist(site.arguments["grad_output"].dtype in FLOATS, Reason.DTYPE)
    return grad_output * F.AS_NUMBER(mask) * scale


exact(aten.relu.default, lambda self: F.MAXIMUM(self, 0), dtypes=NUMBERS, role=Role.RELU)
exact(
    aten.threshold.default,
    lambda self, threshold, value: F.WHERE(self <= threshold, value, self),
    wide_scalars=(False, True),
)
exact(
    aten.threshold_backward.default,
    lambda grad_output, self, threshold: F.WHERE(self <= threshold, 0, grad_output),
    wide_scalars=(False, True),
    order=("self", "grad_output"),
)
exact(
    aten.hardtanh.default,
    lambda self, min_val, max_val: clamp(self, min_val, max_val),
    strides=Strides.PRESERVED,
    role=Role.HARDTANH,
    special=_ordered_bounds,
)
exact(aten.hardtanh_backward.default, _hardtanh_backward, varies_on_cpu=True)
exact(aten.leaky_relu.default, lambda self, negative_slope: F.WHERE(self > 0, self, self * negative_slope))
exact(aten.leaky_relu_backward.default, _leaky_relu_backward, order=("self", "grad_output"))
pointwise(aten.hardsigmoid.default, lambda site, self: _sixth_of(site, clamp(self + 3, 0.0, 6.0)))
pointwise(
    aten.hardsigmoid_backward.default,
    lambda grad_output, self: F.WHERE((self > -3) & (self < 3), grad_output * _SIXTH, 0),
)
pointwise(aten.hardswish.default, lambda site, self: _sixth_of(site, self * clamp(self + 3, 0.0, 6.0)))
pointwise(
    aten.hardswish_backward.default,
    lambda grad_output, self: F.WHERE(
        self <= -3, 0, F.WHERE(self < 3, grad_output * (F.FAST_DIVIDE(self, 3) + 0.5), grad_output)
    ),
)
exact(
    aten.native_dropout_backward.default, _dropout_backward, strides=Strides.SUGGESTED, order=("grad_output",)
)

# Sigmoids.


def _sigmoid(site: Site, self: Expression, numerator: Term = 1.0) -> Expression:
    # A half-precision result cannot tell the fast instructions from the accurate ones.
    if site.dtype in HALVES:
        return F.FAST_DIVIDE(numerator, 1 + F.FAST_EXP(-self))
    return numerator / (1 + F.EXP(-self))


def _one_minus_square(x: Expression) -> Expression:
    return F.FMA(-x, x, 1.0)


def _tanh_backward(site: Site, grad_output: Expression, output: Expression) -> Expression:
    if site.dtype in HALVES:
        return grad_output * site.rounded(1 - site.rounded(output * output))
    return grad_output * _one_minus_square(output)


def _silu_backward(site: Site, grad_output: Expression, self: Expression) -> Expression:
    sigmoid = _sigmoid(site, self)
    return grad_output * sigmoid * F.FMA(self, 1 - sigmoid, 1.0)


pointwise(aten.sigmoid.default, _sigmoid)
pointwise(
    aten.sigmoid_backward.default,
    lambda site, grad_output, output: site.rounded(grad_output * site.rounded(1 - output)) * output,
)
pointwise(aten.tanh_backward.default, _tanh_backward)
pointwise(aten.silu.default, lambda site, self: _sigmoid(site, self, self), role=Role.SILU)
pointwise(aten.silu_backward.default, _silu_backward)

# GELU.


def _gelu_tanh(x: Expression) -> tuple[Expression, Expression]:
    """The hyperbolic tangent in GELU's approximation, and the derivative of its argument."""
    beta, kappa = math.sqrt(2 / math.pi), 0.044715
    return F.TANH(beta * F.FMA(kappa, x * x * x, x)), beta * (1 + 3 * kappa * (x * x))


def _one_plus_erf(site: Site, x: Expression) -> Expression:
    # Adding one leaves only the absolute error, which a half-precision result cannot show. Eager's CPU
    # kernels for float32 have as much.
    is_coarse = site.dtype in HALVES or (site.in_cpp and site.dtype == torch.float32)
    return 1 + (F.COARSE_ERF if is_coarse else F.ERF)(x * math.sqrt(0.5))


def _gelu(site: Site, self: Expression, approximate: str) -> Expression:
    if approximate == "tanh":
        return 0.5 * self * (1 + _gelu_tanh(self)[0])
    return self * 0.5 * _one_plus_erf(site, self)


def _gelu_backward(site: Site, grad_output: Expression, self: Expression, approximate: str) -> Expression:
    if approximate == "tanh":
        tanh, slope = _gelu_tanh(self)
        return grad_output * (0.5 * (1 + tanh) + 0.5 * self * _one_minus_square(tanh) * slope)
    exp = F.FAST_EXP if site.dtype in HALVES else F.EXP
    density = exp(-0.5 * self * self) * (1 / math.sqrt(2 * math.pi))
    return grad_output * F.FMA(self, density, 0.5 * _one_plus_erf(site, self))


pointwise(aten.gelu.default, _gelu, role=Role.GELU)
pointwise(aten.gelu_backward.default, _gelu_backward)

# ELU, softplus and Mish.


def _elu_backward(
    site: Site,
    grad_output: Expression,
    self_or_result: Expression,
    alpha: Expression,
    scale: Expression,
    input_scale: Expression,
    is_result: bool,
) -> Expression:
    if is_result:
        site.trace.require(site.arguments["alpha"] >= 0, reason=Reason.INVALID)
        negative = grad_output * input_scale * (self_or_result + alpha * scale)
    else:
        negative = grad_output * input_scale * (alpha * scale) * F.EXP(self_or_result * input_scale)
    return F.WHERE(self_or_result <= 0, negative, grad_output * scale)


def _softplus(x: Expression) -> Expression:
    return F.LOG1P(F.EXP(x))


def _mish_backward(site: Site, grad_output: Expression, self: Expression) -> Expression:
    gate = F.TANH(_softplus(self))
    return grad_output * (gate + self * _sigmoid(site, self) * (1 - gate * gate))


pointwise(
    aten.elu.default,
    lambda self, alpha, scale, input_scale: F.WHERE(
        self > 0, self * scale, F.EXPM1(self * input_scale) * (alpha * scale)
    ),
)
pointwise(aten.elu_backward.default, _elu_backward)
pointwise(
    aten.softplus.default,
    lambda self, beta, threshold: F.WHERE(self * beta > threshold, self, _softplus(self * beta) / beta),
)
pointwise(
    aten.softplus_backward.default,
    lambda site, grad_output, self, beta, threshold: F.WHERE(
        self * beta > threshold, grad_output, _sigmoid(site, self * beta, grad_output)
    ),
)
pointwise(aten.mish.default, lambda self: self * F.TANH(_softplus(self)))
pointwise(aten.mish_backward.default, _mish_backward)
