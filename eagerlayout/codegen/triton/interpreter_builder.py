"""Triton's numpy back end, corrected and completed so that it computes what the GPU does."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

Array = NDArray[Any]

# The running thread block's ids, and the grid's sizes.
program: ContextVar[tuple[Sequence[int], Sequence[int]]] = ContextVar("program")

# Keyed by name, since comparing Triton's dtypes is slow. A bf16 is held as its bits.
_STORAGE: dict[str, np.dtype[Any]] = {
    "int1": np.dtype(np.bool_),
    "bf16": np.dtype(np.uint16),
    **{f"fp{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"{sign}int{bits}": np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
_ADDRESS = np.dtype(np.uint64)

_LIBDEVICE: dict[str, Callable[..., Array]] = {
    **{
        name: getattr(np, name)
        for name in (
            *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "hypot"),
            *("sin", "cos", "tan", "sinh", "cosh", "tanh"),
            *("floor", "ceil", "trunc", "rint", "fmod", "copysign", "signbit", "isnan", "isinf"),
        )
    },
    **{
        f"a{name}": getattr(np, f"arc{name}")
        for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
    },
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "erfc": np.vectorize(math.erfc, otypes=[np.float64]),
    "pow": np.power,
    "powi": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def storage_type(dtype: tl.dtype) -> np.dtype[Any]:
    return _ADDRESS if dtype.is_ptr() else _STORAGE[dtype.name]


def _numbers(handle: TensorHandle) -> Array:
    data: Array = handle.data
    return (data.astype(np.uint32) << 16).view(np.float32) if handle.dtype.is_bf16() else data


def make_handle(numbers: Array, dtype: tl.dtype) -> TensorHandle:
    """`numbers` converted to `dtype`; floats round to nearest, ties to even."""
    if not dtype.is_bf16():
        return TensorHandle(numbers.astype(storage_type(dtype), copy=False), dtype)
    single = numbers.astype(np.float32, copy=False)
    bits = single.view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return TensorHandle(np.where(np.isnan(single), 0x7FFF, rounded).astype(np.uint16), dtype)


def _multiply_add(x: Array, y: Array, z: Array) -> Array:
    """`x * y + z` in fp64, such that rounding it to the operands' narrower type is the only rounding."""
    product = x.astype(np.float64) * y
    total = product + z
    # Knuth's two-sum recovers what the addition lost. An inexact sum then moves to its odd neighbour,
    # which cannot be a tie in the narrower type.
    addend = total - product
    lost = (product - (total - addend)) + (z - addend)
    moves = np.isfinite(total) & (lost != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(moves, np.nextafter(total, np.copysign(np.inf, lost)), total)


class Builder(InterpreterBuilder):
    """Holds no state of a launch, so threads can share one."""

    def __init__(self) -> None:
        super().__init__()
        self.options: Any = dataclasses.replace(self.options, sanitize_overflow=False)

    def create_get_program_id(self, axis: int) -> TensorHandle:
        return self.get_int32(program.get()[0][axis])

    def create_get_num_programs(self, axis: int) -> TensorHandle:
        return self.get_int32(program.get()[1][axis])

    def get_bf16(self, value: float) -> TensorHandle:
        return make_handle(np.array([value]), tl.bfloat16)

    def cast_impl(self, source: TensorHandle, target: tl.dtype) -> TensorHandle:
        return make_handle(_numbers(source), target.scalar)

    def create_fp_to_ui(self, source: TensorHandle, target: tl.dtype) -> TensorHandle:
        return self.cast_impl(source, getattr(tl, f"uint{target.scalar.primitive_bitwidth}"))

    def binary_op(self, left: TensorHandle, right: TensorHandle, op: Callable[..., Array]) -> TensorHandle:
        if left.dtype.is_bool() and op in (np.add, np.subtract):
            # One-bit integers wrap around, where numpy's booleans saturate.
            op = np.bitwise_xor
        result = op(_numbers(left), _numbers(right))
        return make_handle(result, tl.int1 if result.dtype == np.bool_ else left.dtype)

    def unary_op(self, operand: TensorHandle, op: Callable[..., Array]) -> TensorHandle:
        return make_handle(op(_numbers(operand)), operand.dtype)

    def create_maxnumf(self, left: TensorHandle, right: TensorHandle) -> TensorHandle:
        return self.binary_op(left, right, np.fmax)

    def create_minnumf(self, left: TensorHandle, right: TensorHandle) -> TensorHandle:
        return self.binary_op(left, right, np.fmin)

    def create_fma(self, x: TensorHandle, y: TensorHandle, z: TensorHandle) -> TensorHandle:
        if z.dtype.is_fp64():
            # numpy has no portable wider type, so this rounds twice.
            return make_handle(x.data * y.data + z.data, z.dtype)
        return make_handle(_multiply_add(_numbers(x), _numbers(y), _numbers(z)), z.dtype)

    def create_dot(
        self, left: TensorHandle, right: TensorHandle, total: TensorHandle, *_options: object
    ) -> TensorHandle:
        product = _numbers(left).astype(np.float64) @ _numbers(right).astype(np.float64)
        return make_handle(product + total.data, total.dtype.scalar)

    def create_extern_elementwise(
        self, library: str, path: str, symbol: str, operands: list[TensorHandle], result: tl.dtype, pure: bool
    ) -> TensorHandle:
        name = symbol.removeprefix("__nv_")
        # A last letter may give the precision, as in `expf` and `isnand`.
        function = _LIBDEVICE.get(name) or (_LIBDEVICE.get(name[:-1]) if name[-1] in "fd" else None)
        if function is None:
            raise NotImplementedError(f"the interpreter has no libdevice function {symbol}")
        # In fp64, an fp32 result does not depend on which SIMD routines numpy picks for this CPU.
        return make_handle(
            function(*(operand.data.astype(np.float64) for operand in operands)), result.scalar
        )
