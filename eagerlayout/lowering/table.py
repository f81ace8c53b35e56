"""The table of ops that can be deferred: one row for each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

Op = torch._ops.OpOverload

# Takes a `Trace` and then the op's arguments by name, as symbols. It builds the results with the trace.
Lowering = Callable[..., None]
LoweringT = TypeVar("LoweringT", bound=Lowering)


@dataclass(frozen=True)
class Row:
    op: Op
    family: str
    lowering: Lowering


ROWS: dict[tuple[str, str], Row] = {}


def name_of(op: Op) -> tuple[str, str]:
    return op._schema.name, op._schema.overload_name


def add_row(op: Op, family: str, lowering: Lowering) -> None:
    ROWS[name_of(op)] = Row(op, family, lowering)


def lowering(family: str, *ops: Op) -> Callable[[LoweringT], LoweringT]:
    def register(function: LoweringT) -> LoweringT:
        for op in ops:
            add_row(op, family, function)
        return function

    return register


def find_op(name: str, overload: str) -> Op | None:
    namespace, _, short = name.partition("::")
    packet: Any = getattr(getattr(torch.ops, namespace), short, None)
    return getattr(packet, overload or "default", None)


def mask(op: Op, test: Callable[[torch.Argument], object]) -> int:
    """A bit for each of the op's arguments that passes `test`."""
    return sum(1 << index for index, argument in enumerate(op._schema.arguments) if test(argument))
