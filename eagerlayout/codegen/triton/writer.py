"""Writes the Triton for single instructions and stores, and keeps the kernel's parameters in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from ...ir.program import (
    VECTOR,
    VECTOR_BYTES,
    Address,
    Apply,
    Constant,
    Given,
    Instruction,
    Iota,
    Kind,
    Load,
    Pairing,
    Primitive,
    Program,
    Reduce,
    Select,
    Stride,
    SumOfRows,
    Within,
    inputs_of,
    parameter_dtype,
)
from ..source import Parameter
from . import casts, expressions


class Writer:
    """Instruction i's value is the variable `v{i}`."""

    def __init__(self, program: Program, vector: int = VECTOR) -> None:
        self.program = program
        # What divides each size and stride that the `Program` marks as aligned.
        self._vector = vector
        self.index_type = "i64" if program.wide else "i32"
        self.parameters: list[Parameter] = []
        self.lines: list[str] = []
        # By instruction: its expression, its dtype, the groups that it varies along, its scalars.
        self._expressions: list[str] = []
        self.dtypes: list[torch.dtype] = []
        self.groups: list[frozenset[str]] = []
        self.scalars: list[list[str]] = []
        self.after_rows = program.after_rows
        # By store: the address, and the groups that it varies along.
        self._targets: list[tuple[str, frozenset[str]]] = []
        # By guard: the same test for whole vectors, as a format string that takes their length.
        self._vector_guards: dict[int, str] = {}
        self._indent = 1
        self._written: set[int] = set()

        for name, group in (("x", program.x), ("r", program.r)):
            self.integer(f"{name}_extent", group.vector)
        for name, group in (("x", program.x), ("r", program.r)):
            for loop in range(group.loops - 1):
                self.integer(f"{name}{loop}_size", group.vector and loop == 0)
        for number, instruction in enumerate(program.instructions):
            self._declare(number, instruction)
        for number, store in enumerate(program.stores):
            self._targets.append(self._pointer(f"out{number}", store.dtype, store.address))

    def line(self, text: str) -> None:
        self.lines.append("    " * self._indent + text)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """A value whose line is written inside this scope is recomputed if it is needed afterwards."""
        outside = set(self._written)
        yield
        self._written = outside

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header)
        self._indent += 1
        with self.scope():
            yield
        self._indent -= 1

    def loop(
        self, name: str, start: str, stop: str, step: object, stages: int
    ) -> AbstractContextManager[None]:
        bounds = f"{start}, {stop}, {step}"
        iterations = f"range({bounds})" if stages == 1 else f"tl.range({bounds}, num_stages={stages})"
        return self.block(f"for {name} in {iterations}:")

    def integer(self, name: str, vector: bool = False) -> str:
        return self.multiple(name, self._vector if vector else 1)

    def multiple(self, name: str, divisor: int) -> str:
        self.parameters.append(Parameter(name, self.index_type, divisor))
        return name

    def pointer(self, name: str, dtype: torch.dtype, aligned: bool = True) -> None:
        self.parameters.append(
            Parameter(name, f"*{casts.signature_type(dtype)}", VECTOR_BYTES if aligned else 1)
        )

    def program_id(self) -> str:
        return "tl.program_id(0)" + (".to(tl.int64)" if self.program.wide else "")

    def lanes(self, count: int) -> str:
        return f"tl.arange(0, {count})" + (".to(tl.int64)" if self.program.wide else "")

    def add_workspace(self) -> None:
        self.pointer("counters", torch.int32)
        self.pointer("partials", torch.int64)

    def split_index(self, name: str) -> None:
        """Defines the mask and each loop's index from a group's flat index."""
        self.line(f"{name}_mask = {name} < {name}_extent")
        loops = getattr(self.program, name).loops
        rest = name
        for loop in range(loops - 1):
            self.line(f"{name}{loop} = {rest} % {name}{loop}_size")
            rest = f"{rest} // {name}{loop}_size"
        if loops > 1:
            self.line(f"{name}{loops - 1} = {rest}")

    def value(self, number: int) -> str:
        """The variable for an instruction, which is written first if it is not in scope."""
        if number not in self._written:
            for input in inputs_of(self.program.instructions[number]):
                self.value(input)
            self.define(number, self._expressions[number])
        return f"v{number}"

    def define(self, number: int, expression: str) -> None:
        self.line(f"v{number} = {expression}")
        self._written.add(number)

    def _below(self, number: int, descends: Callable[[int], bool]) -> list[int]:
        """An instruction and, under each one for which `descends` holds, its inputs, depth first."""
        met: dict[int, None] = {}
        stack = [number]
        while stack:
            if (each := stack.pop()) not in met:
                met[each] = None
                stack += reversed(inputs_of(self.program.instructions[each])) if descends(each) else ()
        return list(met)

    def hoist(self, number: int) -> None:
        """Writes the parts of an instruction that do not vary along r."""
        for each in self._below(number, lambda each: "r" in self.groups[each] and each not in self._written):
            if "r" not in self.groups[each]:
                self.value(each)

    def load_for(self, number: int) -> None:
        """Writes the loads that an instruction makes besides its reductions', if no index is computed."""
        instructions = self.program.instructions
        for each in self._below(number, lambda each: isinstance(instructions[each], Apply)):
            if isinstance(instructions[each], Load) and not inputs_of(instructions[each]):
                self.value(each)

    def store_varies_along_r(self, number: int) -> bool:
        return "r" in self._targets[number][1] | self.groups[self.program.stores[number].value]

    def store(self, number: int) -> None:
        store = self.program.stores[number]
        address, varying = self._targets[number]
        groups = varying | self.groups[store.value] | {"r" if self.after_rows[store.value] else "x"}
        value = casts.to_store(self.value(store.value), store.dtype)
        call = "tl.store({}, {}, {})"
        for index in store.address.indices:
            self.value(index)
            # Every element is added, even where they are all alike.
            groups |= set("xr" if self.program.r.loops else "x")
            call = 'tl.atomic_add({}, {}, {}, sem="relaxed")'
        self.line(call.format(_spread(address, groups - varying), value, _mask(groups, None)))

    def _offset(self, name: str, address: Address) -> tuple[list[str], frozenset[str]]:
        terms, groups = [], set()
        for group, strides in (("x", address.x), ("r", address.r)):
            for loop, stride in enumerate(strides):
                index = f"{group}{loop}" if len(strides) > 1 else group
                if stride == Stride.VARIES:
                    index += " * " + self.integer(f"{name}_{index}_stride", address.aligned)
                if stride != Stride.ZERO:
                    terms.append(index)
                    groups.add(group)
        for position, number in enumerate(address.indices):
            stride_name = self.integer(f"{name}_index{position}_stride", address.aligned)
            terms.append(f"v{number}{'' if self.program.wide else '.to(tl.int32)'} * {stride_name}")
            groups |= self.groups[number]
        if division := {Pairing.REMAINDER: "%", Pairing.QUOTIENT: "//"}.get(address.pairing):
            terms = [f"({' + '.join(terms)}) {division} 2"]
        return terms, frozenset(groups)

    def _pointer(self, name: str, dtype: torch.dtype, address: Address) -> tuple[str, frozenset[str]]:
        self.pointer(name, dtype, address.aligned)
        terms, groups = self._offset(name, address)
        offset = " + ".join(terms)
        return (f"{name} + ({offset})" if len(terms) > 1 else " + ".join([name, *terms])), groups

    def _scalar(self, name: str, dtype: torch.dtype) -> str:
        passed = parameter_dtype(dtype)
        self.parameters.append(Parameter(name, casts.signature_type(passed)))
        return casts.converted(name, passed, dtype)

    def operand(self, primitive: Primitive, position: int, input: int) -> str:
        return casts.converted(f"v{input}", self.dtypes[input], primitive.inputs[position])

    def _is_vector(self, instruction: Instruction) -> bool:
        """Whether its address is aligned, and counts up along the innermost loop and no other."""
        assert isinstance(instruction, Load | Iota)
        address, program = instruction.address, self.program
        along_r = program.kind in (Kind.ROWS, Kind.TILED)
        group, strides = (program.r, address.r) if along_r else (program.x, address.x)
        is_unit = [*address.x, *address.r].count(Stride.UNIT) == 1 and strides[:1] == (Stride.UNIT,)
        return address.aligned and group.vector and is_unit and not address.indices and not address.pairing

    def _guard_for(self, load: Load) -> str | None:
        """A guard that ends inside a vector would rule out vector loads, though all of it is readable."""
        if load.guard in self._vector_guards and self._is_vector(load):
            return self._vector_guards[load.guard].format(min(VECTOR_BYTES // load.dtype.itemsize, VECTOR))
        return None if load.guard is None else f"v{load.guard}"

    def _declare(self, number: int, instruction: Instruction) -> None:
        groups = frozenset[str]().union(*(self.groups[input] for input in inputs_of(instruction)))
        scalars = []
        if isinstance(instruction, Apply | Reduce):
            dtype = instruction.primitive.dtype
            scalars = [self._scalar(f"s{number}_{i}", t) for i, t in enumerate(instruction.primitive.scalars)]
        match instruction:
            case Load(dtype, guard, address):
                pointer, varying = self._pointer(f"in{number}", dtype, address)
                groups |= varying
                arguments = [_spread(pointer, groups - varying), _mask(groups, self._guard_for(instruction))]
                expression = casts.loaded(f"tl.load({', '.join(filter(None, arguments))})", dtype)
                if address.pairing in (Pairing.FIRST, Pairing.SECOND):
                    expression = f"rt.{address.pairing.name.lower()}_of_pairs({expression})"
            case Iota(is_value, address):
                start = self.integer(f"start{number}", address.aligned)
                terms, groups = self._offset(f"index{number}", address)
                expression, dtype = " + ".join([start, *terms]), torch.int64
                expression = f"({expression}).to(tl.int64)" if is_value else expression
            case Constant(dtype):
                expression = self._scalar(f"s{number}", dtype)
            case Given(dtype):
                expression, groups = "", frozenset("xr")
            case Apply(primitive, inputs):
                operands = [self.operand(primitive, i, input) for i, input in enumerate(inputs)]
                expression = expressions.render(primitive, [*operands, *scalars])
            case Reduce():
                expression, groups = "", frozenset("x")
            case SumOfRows(primitive):
                expression, dtype, groups = "", primitive.dtype, frozenset("r")
            case Within(guard, aligned, index):
                low, high = (self.integer(f"{bound}{number}", aligned) for bound in ("low", "high"))
                expression = f"(v{index} >= {low}) & (v{index} < {high})" + (
                    "" if guard is None else f" & v{guard}"
                )
                dtype = torch.bool
                if not aligned and guard is None and self._is_vector(self.program.instructions[index]):
                    self._vector_guards[number] = (
                        f"(v{index} >= {low} // {{0}} * {{0}}) & (v{index} < tl.cdiv({high}, {{0}}) * {{0}})"
                    )
            case Select(condition, chosen, otherwise):
                expression, dtype = f"tl.where(v{condition}, v{chosen}, v{otherwise})", self.dtypes[chosen]
        self._expressions.append(expression)
        self.dtypes.append(dtype)
        self.groups.append(groups)
        self.scalars.append(scalars)


def _spread(pointer: str, groups: frozenset[str]) -> str:
    """Gives a pointer the shape of groups that it does not vary along."""
    return " + ".join([pointer, *(f"tl.zeros_like({group})" for group in sorted(groups))])


def _mask(groups: frozenset[str], guard: str | None) -> str:
    masks = [f"{group}_mask" for group in "xr" if group in groups]
    return " & ".join(masks if guard is None else [*masks, guard])
