"""Gives each distinct primitive an id, and a C++ `Primitive` (csrc/ir/primitive.h).

That holds a `Replay`: the ATen call that computes the primitive when there is no compiled kernel.
"""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..ir.program import Primitive, parameter_dtype
from ..native.interface import Extension
from . import table
from .reasons import Declined, Reason


class Source(enum.IntEnum):
    """Where the ATen fallback finds an argument."""

    INPUT = 0
    SCALAR = 1
    FLOAT = 2
    WRAPPED_NUMBER = 3
    HOST_TENSOR = 4
    FIXED = 5


class Role(enum.IntEnum):
    """What folding and fusion need to recognise."""

    OTHER = 0
    CAST = 1
    SUM = 2
    RELU = 3
    HARDTANH = 4
    # A reduction that adds in float32.
    FLOAT_TOTAL = 5
    RSQRT = 6
    # It maps positions to random values.
    RANDOM = 7
    # A reduction to the maximum or the minimum.
    EXTREME = 8
    SILU = 9
    GELU = 10
    # A norm's mean or biased variance.
    MOMENT = 11


@dataclass(frozen=True)
class Replay:
    op: table.Op
    # For each of the op's arguments: its source, its index there, and its fixed value or dtype.
    arguments: tuple[tuple[Source, int, object], ...]
    in_place: table.Op | None = None
    # A mask of the inputs that the op is affine in.
    affine: int = 0
    role: Role = Role.OTHER
    # For each input, the operand that must be zero to make the op linear in it, or -1. Scalars count last.
    addends: tuple[int, ...] = ()
    # Which of the op's results is the primitive's.
    result: int = 0
    # The `out=` overload.
    out: table.Op | None = None


class Primitives:
    def __init__(self, extension: Extension, is_replaced: Callable[[str], bool]) -> None:
        self.by_id: list[Primitive] = []
        self._extension = extension
        self._is_replaced = is_replaced
        self._handles: dict[tuple[Primitive, str], object] = {}
        self._lock = threading.Lock()

    def handle(self, primitive: Primitive, replay: Replay) -> object:
        if self._is_replaced(replay.op._schema.name):
            raise Declined(Reason.REPLACED)
        # By repr, since 1, 1.0 and True are equal and yet ATen treats them differently.
        key = (primitive, repr(replay))
        with self._lock:
            if key not in self._handles:
                scalar_types: list[torch.dtype] = [parameter_dtype(dtype) for dtype in primitive.scalars]
                self._handles[key] = self._extension.make_primitive(
                    len(self.by_id),
                    table.name_of(replay.op),
                    table.name_of(replay.in_place) if replay.in_place else None,
                    table.name_of(replay.out) if replay.out else None,
                    replay.arguments,
                    primitive.dtype,
                    scalar_types,
                    replay.affine,
                    replay.addends,
                    replay.role,
                    replay.result,
                )
                self.by_id.append(primitive)
            return self._handles[key]
