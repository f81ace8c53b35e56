"""The table of ops that can be deferred: one row for each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

Op = torch._ops.OpOverload

# Takes a `Trace` and then the op's arguments by name, as symbols. It builds the results with the trace.
Recipe = Callable[..., None]
RecipeT = TypeVar("RecipeT", bound=Recipe)


@dataclass(frozen=True)
class Row:
    op: Op
    family: str
    recipe: Recipe


ROWS: dict[tuple[str, str], Row] = {}


def name_of(op: Op) -> tuple[str, str]:
    return op._schema.name, op._schema.overload_name


def add_row(op: Op, family: str, recipe: Recipe) -> None:
    ROWS[name_of(op)] = Row(op, family, recipe)


def recipe(family: str, *ops: Op) -> Callable[[RecipeT], RecipeT]:
    def register(function: RecipeT) -> RecipeT:
        for op in ops:
            add_row(op, family, function)
        return function

    return register


def find_op(name: str, overload: str) -> Op | None:
    namespace, _, short = name.partition("::")
    packet: Any = getattr(getattr(torch.ops, namespace), short, None)
    return getattr(packet, overload or "default", None)
