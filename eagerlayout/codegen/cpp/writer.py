"""Writes the C++ for single instructions and stores, and for the loops of one group.

Vectors lie along the innermost loop of one group. Each value is written in the outermost loop that it can be.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from ...ir.program import (
    Address,
    Apply,
    Constant,
    Instruction,
    Iota,
    Kind,
    Load,
    Program,
    Reduce,
    Select,
    Stride,
    SumOfRows,
    Within,
    inputs_of,
    parameter_dtype,
)
from . import expressions

# What a value varies along: "x0" and "r0" are the groups' innermost loops, and "x" and "r" their others.
Loops = frozenset[str]
ALONG_X, ALONG_R = Loops({"x", "x0"}), Loops({"r", "r0"})


@dataclass(frozen=True)
class _Place:
    """An `Address` in C++."""

    # Of the first lane, and from one lane to the next.
    offset: str
    stride: str
    loops: Loops
    # For a gather whose indices differ from lane to lane: a vector to add to the lanes' offsets.
    moves: str = ""
    # The stride of the innermost loop of the group that vectors do not lie along.
    across: str = "0"


class Writer:
    """Instruction i's value is the variable `v{i}`.

    That is a vector, except that an Iota's is its first lane and a Within's is a set of lanes.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        # The group that vectors lie along.
        self.along = "r" if program.kind in (Kind.ROWS, Kind.TILED) else "x"
        self.parameters: list[str] = []
        self.lines: list[str] = []
        # The size of the largest element that is worth a whole register.
        self.widest_bytes = 4
        # By instruction: its dtype, the loops that it varies along, its scalars, and its expression.
        self.dtypes: list[torch.dtype] = []
        self.varies: list[Loops] = []
        self.scalars: list[list[str]] = []
        self._expressions: list[str] = []
        self._iota_strides: dict[int, str] = {}
        # By name, what `prefetch` asks for: the buffers that are dense along a vector and strided across.
        self._by_rows: dict[str, _Place] = {}
        # The loads whose lanes are not neighbours in memory.
        self.scattered_loads: set[int] = set()
        # By instruction, the loads that go through a `Tile`, and their guards.
        self.tiles: dict[int, tuple[_Place, int | None]] = {}
        self._depth = 1
        self._written: set[int] = set()
        self._open = Loops()

        groups = {"x": program.x, "r": program.r}
        extents = {name: self._parameter(f"{name}_extent") for name in groups}
        for name, group in groups.items():
            sizes = [self._parameter(f"{name}{loop}_size") for loop in range(group.loops - 1)]
            kind = f"Group<{len(sizes) + 1}, {'kLanes' if name == self.along else 1}>"
            self.line(f"const {kind} {name}_group({', '.join([extents[name], *sizes])});")
        for number, instruction in enumerate(program.instructions):
            self._declare(number, instruction)
        self.targets = [
            self._buffer(f"out{number}", store.dtype, store.address)
            for number, store in enumerate(program.stores)
        ]
        for store, target in zip(program.stores, self.targets, strict=True):
            self._make_room_for([store.dtype], target.loops)

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    @contextmanager
    def block(self, header: str, end: str = "") -> Iterator[None]:
        """A value that is written inside the block is recomputed if it is needed afterwards."""
        self.line(header + " {")
        outside = set(self._written), self._open
        self._depth += 1
        yield
        self._depth -= 1
        self._written, self._open = outside
        self.line("}" + end)

    @contextmanager
    def loops(self, name: str, steps: str, needed: Sequence[int]) -> Iterator[None]:
        """Loops over a `Range` of a group's steps. The body will need the instructions in `needed`."""
        self._hoist(needed)
        with self.block(f"for (Runs {name}({name}_group, {steps}); {name}; ++{name})"):
            self._open |= {name}
            self._hoist(needed)
            start = f"i64 {name}0 = {name}.first(), {name}_step = {name}.step"
            advance = f"{name}0 += kLanes" if name == self.along else f"++{name}0"
            with self.block(f"for ({start}; {name}0 < {name}.last(); {advance}, ++{name}_step)"):
                self._open |= {f"{name}0"}
                if name == self.along:
                    self.line(f"const Lanes lanes = first_lanes({name}.last() - {name}0);")
                yield

    def define(self, number: int, expression: str) -> None:
        self.line(f"const auto v{number} = {expression};")
        self._written.add(number)

    def has_written(self, number: int) -> bool:
        return number in self._written

    def value(self, number: int, dtype: torch.dtype) -> str:
        """An instruction's vector as `dtype`. The instruction is written first if it is not in scope."""
        self._write(number)
        return self._operand(number, dtype)

    def store(self, numbers: Sequence[int]) -> None:
        """All the values are computed first, since a store may overwrite an input."""
        stores = self.program.stores
        values = [self.value(stores[number].value, stores[number].dtype) for number in numbers]
        for number, value in zip(numbers, values, strict=True):
            target = self.targets[number]
            self.line(f"out{number}.{_access('store', target, value, self._lanes(target.loops, None))};")

    def prefetch(self, rows: str) -> None:
        """Asks for the lines that this step of x will touch so many rows further on."""
        for name, place in self._by_rows.items():
            self.line(f"{name}.prefetch({place.offset} + {rows} * {place.across});")

    def fill_tiles(self, block: str) -> None:
        """Transposes a block of r for the next vector of x, whenever the last one is used up."""
        self.line("const i64 column = (x0 - x.first()) % kLanes;")
        guards = [guard for _, guard in self.tiles.values() if guard is not None]
        with self.block("if (column == 0)"), self.loops("r", block, guards):
            for each in guards:
                self._write(each)
            for number, (place, guard) in self.tiles.items():
                source = f"in{number}, {place.offset}, {place.stride}, {self._lanes(place.loops, guard)}"
                self.line(f"tile{number}.fill(r_step - start, {source}, first_lanes(x.last() - x0));")

    def _write(self, number: int) -> None:
        if number not in self._written:
            for input in inputs_of(self.program.instructions[number]):
                self._write(input)
            self.define(number, self._expressions[number])

    def _hoist(self, needed: Sequence[int]) -> None:
        """Writes the parts of these instructions that vary along no loop but the open ones."""
        pending, seen = list(needed), set(self._written)
        while pending:
            if (number := pending.pop()) not in seen:
                seen.add(number)
                if self.varies[number] <= self._open:
                    self._write(number)
                else:
                    pending += inputs_of(self.program.instructions[number])

    def _parameter(self, name: str, type: str = "i64") -> str:
        self.parameters.append(f"const auto {name} = unpack<{type}>(arguments[{len(self.parameters)}]);")
        return name

    def _scalar(self, name: str, dtype: torch.dtype) -> str:
        return self._parameter(name, expressions.element(parameter_dtype(dtype)))

    def _place(self, name: str, address: Address) -> _Place:
        terms, loops, innermost = [], set(), {"x": "0", "r": "0"}
        for group, strides in (("x", address.x), ("r", address.r)):
            is_flat = len(strides) < getattr(self.program, group).loops
            for loop, kind in enumerate(strides):
                if kind == Stride.ZERO:
                    continue
                stride = "1" if kind == Stride.UNIT else self._parameter(f"{name}_{group}{loop}_stride")
                if is_flat:
                    index, moved = f"({group}.flat + {group}0)", {group, f"{group}0"}
                elif loop > 0:
                    index, moved = f"{group}.index[{loop}]", {group}
                else:
                    index, moved = f"{group}0", {f"{group}0"}
                terms.append(index if kind == Stride.UNIT else f"{index} * {stride}")
                loops |= moved
                if loop == 0:
                    innermost[group] = stride
        moves = []
        for position, number in enumerate(address.indices):
            index, stride = (
                self._operand(number, torch.int64),
                self._parameter(f"{name}_index{position}_stride"),
            )
            loops |= self.varies[number]
            if f"{self.along}0" in self.varies[number]:
                self._make_room_for([torch.int64], self.varies[number])
                moves.append(f"{index} * {stride}")
            else:
                terms.append(f"{index}[0] * {stride}")
        offset = " + ".join(terms) or "0"
        along, (across,) = innermost.pop(self.along), innermost.values()
        return _Place(offset, along, Loops(loops), " + ".join(moves), across)

    def _buffer(self, name: str, dtype: torch.dtype, address: Address) -> _Place:
        self._parameter(name, f"Buffer<{expressions.storage_format(dtype)}>")
        place = self._place(name, address)
        if place.stride == "1" and place.across != "0" and not address.indices:
            self._by_rows[name] = place
        return place

    def _lanes(self, loops: Loops, guard: int | None) -> str:
        sets = ["lanes"] * (f"{self.along}0" in loops) + [f"v{guard}"] * (guard is not None)
        return " & ".join(sets) or "kAllLanes"

    def _operand(self, number: int, dtype: torch.dtype) -> str:
        if number not in self._iota_strides:
            return expressions.converted(f"v{number}", self.dtypes[number], dtype)
        # Counting in int32 wraps around as the conversion would.
        counted = dtype if dtype == torch.int32 else torch.int64
        iota = f"iota<{expressions.element(counted)}>(v{number}, {self._iota_strides[number]})"
        return expressions.converted(iota, counted, dtype)

    def _make_room_for(self, dtypes: Sequence[torch.dtype], loops: Loops) -> None:
        """Halves the number of lanes for a float64, or for an int64 that differs from lane to lane."""
        if torch.float64 in dtypes or (torch.int64 in dtypes and f"{self.along}0" in loops):
            self.widest_bytes = 8

    def _declare(self, number: int, instruction: Instruction) -> None:
        loops = Loops().union(*(self.varies[input] for input in inputs_of(instruction)))
        scalars: list[str] = []
        if isinstance(instruction, Apply | Reduce | SumOfRows):
            primitive, dtype = instruction.primitive, instruction.primitive.dtype
            scalars = [self._scalar(f"s{number}_{i}", each) for i, each in enumerate(primitive.scalars)]
            self._make_room_for([*primitive.inputs, dtype], loops)
        match instruction:
            case Load(dtype, guard, address):
                place = self._buffer(f"in{number}", dtype, address)
                loops |= place.loops
                verb = (
                    "load_guarded"
                    if guard is not None and place.stride == "1" and not place.moves
                    else "load"
                )
                expression = f"in{number}.{_access(verb, place, self._lanes(loops, guard))}"
                if place.moves or place.stride not in ("0", "1"):
                    self.scattered_loads.add(number)
                is_transposed = place.across == "1" and place.stride != "0" and not address.indices
                has_steady_guard = guard is None or "x0" not in self.varies[guard]
                if self.program.kind == Kind.TILED and is_transposed and has_steady_guard:
                    self.tiles[number] = place, guard
                    expression = f"tile{number}.load(r_step - start, column)"
                self._make_room_for([dtype], loops)
            case Iota(_, address):
                start = self._parameter(f"start{number}")
                place = self._place(f"index{number}", address)
                expression, dtype, loops = f"{start} + {place.offset}", torch.int64, place.loops
                self._iota_strides[number] = place.stride
            case Constant(dtype):
                expression = expressions.splat(self._scalar(f"s{number}", dtype), dtype)
                self._make_room_for([dtype], loops)
            case Apply(primitive, inputs):
                operands = [
                    *map(self._operand, inputs, primitive.inputs),
                    *map(expressions.splat, scalars, primitive.scalars),
                ]
                expression = expressions.render(primitive, operands)
            case Reduce():
                expression, loops = "", ALONG_X
            case SumOfRows():
                expression, loops = "", ALONG_R
            case Within(guard, _, index):
                low, high = (self._parameter(f"{bound}{number}") for bound in ("low", "high"))
                expression = f"within(v{index}, {self._iota_strides[index]}, {low}, {high})"
                expression, dtype = expression + ("" if guard is None else f" & v{guard}"), torch.bool
            case Select(condition, chosen, otherwise):
                dtype = self.dtypes[chosen]
                choices = ", ".join(self._operand(each, dtype) for each in (chosen, otherwise))
                expression = f"where(as_bools(v{condition}), {choices})"
        self._expressions.append(expression)
        self.dtypes.append(dtype)
        self.varies.append(loops)
        self.scalars.append(scalars)


def _access(verb: str, place: _Place, *arguments: str) -> str:
    """A call of the method of `Buffer` that suits the stride between lanes."""
    if place.moves:
        return f"{verb}_gathered({', '.join([place.offset, place.stride, place.moves, *arguments])})"
    if place.stride in ("0", "1"):
        return f"{verb}{'_one' * (place.stride == '0')}({', '.join([place.offset, *arguments])})"
    return f"{verb}_strided({', '.join([place.offset, place.stride, *arguments])})"
