"""Small tensors of one value, or of consecutive integers. On a GPU each would cost a launch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..lowering.elementwise import require_representable
from ..lowering.reasons import Reason
from ..lowering.strides import Strides
from ..lowering.symbols import Number, Scalar, Tensor, Value
from ..lowering.table import lowering
from ..lowering.trace import Trace
from .algebra import Algebra

aten = torch.ops.aten

# A larger tensor may be there to reserve memory, or to find out whether it fits.
MAX_ELEMENTS = 1 << 22


def _require_usual(
    trace: Trace, has_model: bool, layout: int | None, device: str | None, pin_memory: bool | None
) -> None:
    trace.require_kernels(exact=True)
    trace.insist(trace.target.on_gpu, Reason.GPU_ONLY)
    trace.insist(device == "same" or (has_model and device is None), Reason.DEVICES)
    trace.insist(not layout and not pin_memory, Reason.OPTION)


def _require_small(trace: Trace, sizes: Sequence[Number]) -> None:
    count = trace.number(1)
    for size in sizes:
        trace.require(size > 0, size <= MAX_ELEMENTS, reason=Reason.LARGE_FACTORY)
        count *= size
        trace.require(count <= MAX_ELEMENTS, reason=Reason.LARGE_FACTORY)


def _constant(trace: Trace, value: Scalar, sizes: Sequence[Number], dtype: torch.dtype) -> Value:
    _require_small(trace, sizes)
    require_representable(trace, trace.number(value), dtype)
    return trace.constant(value, sizes, dtype)


def _value_in_name(trace: Trace) -> int:
    return int("ones" in trace.op._schema.name)


@lowering("copy", aten.scalar_tensor.default)
def scalar_tensor(trace: Trace, s: Number, dtype: torch.dtype | None, **options: Any) -> None:
    """`where` makes one of these for each number that it is given."""
    _require_usual(trace, False, **options)
    trace.give(_constant(trace, s, [], dtype or torch.get_default_dtype()))


@lowering("copy", aten.zeros.default, aten.ones.default, aten.full.default)
def full(
    trace: Trace,
    size: list[Number],
    dtype: torch.dtype | None,
    fill_value: Number | None = None,
    **options: Any,
) -> None:
    _require_usual(trace, False, **options)
    kind = float if fill_value is None else fill_value.type
    dtype = dtype or {bool: torch.bool, int: torch.int64, float: torch.get_default_dtype()}[kind]
    trace.give(_constant(trace, _value_in_name(trace) if fill_value is None else fill_value, size, dtype))


@lowering("copy", aten.new_zeros.default, aten.new_ones.default, aten.new_full.default)
def new_full(
    trace: Trace,
    self: Tensor,
    size: list[Number],
    dtype: torch.dtype | None,
    fill_value: Number | None = None,
    **options: Any,
) -> None:
    _require_usual(trace, True, **options)
    value = _value_in_name(trace) if fill_value is None else fill_value
    trace.give(_constant(trace, value, size, dtype or self.dtype))


@lowering("copy", aten.zeros_like.default, aten.ones_like.default, aten.full_like.default)
def full_like(
    trace: Trace,
    self: Tensor,
    dtype: torch.dtype | None,
    memory_format: torch.memory_format | None,
    fill_value: Number | None = None,
    **options: Any,
) -> None:
    _require_usual(trace, True, **options)
    trace.insist(memory_format in (None, torch.preserve_format), Reason.OPTION)
    value = _value_in_name(trace) if fill_value is None else fill_value
    trace.give(_constant(trace, value, self.sizes, dtype or self.dtype), Strides.PRESERVED, self)


@lowering("copy", aten.arange.default, aten.arange.start)
def arange(
    trace: Trace, end: Number, dtype: torch.dtype | None, start: Number | None = None, **options: Any
) -> None:
    _require_usual(trace, False, **options)
    are_integers = end.type is int and (start is None or start.type is int)
    trace.insist(are_integers and dtype in (None, torch.int64), Reason.DTYPE)
    if start is None:
        _require_small(trace, [end])
        trace.give(trace.arange(end))
    else:
        # Eager works the length out in floating point.
        trace.require(start >= -MAX_ELEMENTS, start <= MAX_ELEMENTS, reason=Reason.NUMBER)
        trace.require(end > start, reason=Reason.LARGE_FACTORY)
        _require_small(trace, [end - start])
        trace.give(Algebra(trace).add(trace.arange(end - start), start))
