"""Turns a `Program` into a C++ kernel: its tasks, and the loops around what `Writer` writes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from ...ir.program import Apply, Instruction, Kind, Program, Reduce, SumOfRows, inputs_of
from ..source import KernelSource, kernel_name
from .expressions import element, storage_format
from .reductions import Accumulator, accumulators
from .writer import ALONG_R, Writer

_ELEMENTS = "x_extent * r_extent"


@dataclass(frozen=True)
class Generated:
    source: KernelSource
    ops: int
    parameters: int


def generate(program: Program) -> Generated:
    writer = Writer(program)
    if program.kind in (Kind.FLAT, Kind.TILED):
        _write_pointwise(writer)
    elif program.split:
        _Reduction(writer).write_split()
    else:
        _Reduction(writer).write()
    name = kernel_name(program.ops)
    lines = [
        f"#define WIDEST_BYTES {writer.widest_bytes}",
        *(f'#include "{header}"' for header in _headers(program)),
        "",
        f'extern "C" void {name}(const i64* arguments, Runtime& runtime) {{',
        *(f"  {parameter}" for parameter in writer.parameters),
        *writer.lines,
        "}",
        "",
    ]
    return Generated(KernelSource(name, "\n".join(lines)), len(program.ops) or 1, len(writer.parameters))


def _is_transcendental(instruction: Instruction) -> bool:
    return isinstance(instruction, Apply) and instruction.primitive.is_transcendental


def _headers(program: Program) -> list[str]:
    """Only those that it needs, since parsing them all is a third of a small kernel's compile time."""
    reduces = any(isinstance(each, Reduce | SumOfRows) for each in program.instructions)
    return [
        "loops.h",
        "memory.h",
        "transcendental.h" if any(map(_is_transcendental, program.instructions)) else "functions.h",
        *(["reductions.h"] if reduces else []),
    ]


def _tasks(writer: Writer, count: str) -> AbstractContextManager[None]:
    return writer.block(f"run_tasks(runtime, {count}, [=](i64 task)", ");")


def _count_tasks(writer: Writer, name: str, group: str, elements: str) -> str:
    """Defines how many tasks share a group. Returns one task's steps."""
    writer.line(f"const i64 {name} = tasks_for(runtime, {group}_group.steps, {elements});")
    return f"{group}_group.all().part(task, {name})"


@contextmanager
def _blocks(writer: Writer, steps: str, size: str) -> Iterator[str]:
    """Loops over blocks of a range of r, and gives the steps of one."""
    with writer.block(f"for (i64 start = {steps}.begin; start < {steps}.end; start += {size})"):
        yield f"{{start, smaller(start + {size}, {steps}.end)}}"


def _write_pointwise(writer: Writer) -> None:
    stores = range(len(writer.program.stores))
    needed = [store.value for store in writer.program.stores]
    own = _count_tasks(writer, "tasks", "x", _ELEMENTS)
    with _tasks(writer, "tasks"):
        if writer.program.kind == Kind.FLAT:
            with writer.loops("x", own, needed):
                writer.store(stores)
            return
        for number in writer.tiles:
            writer.line(f"Tile<{storage_format(writer.dtypes[number])}, kTileSteps> tile{number};")
        with _blocks(writer, "r_group.all()", "kTileSteps") as block, writer.loops("x", own, needed):
            if writer.tiles:
                writer.fill_tiles(block)
            with writer.loops("r", block, needed):
                writer.store(stores)


class _Reduction:
    """A kernel that makes passes over r. Work that needs a reduction's result goes in the pass after it."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._accumulators = accumulators(writer)
        # By instruction: how many passes must come before it.
        self._passes_before: list[int] = []
        for instruction in writer.program.instructions:
            before = max((self._passes_before[input] for input in inputs_of(instruction)), default=0)
            self._passes_before.append(before + isinstance(instruction, Reduce))
        self._passes = range(max(self._passes_before) + 1)
        after_rows = writer.program.after_rows
        # The stores: within a pass, once for each x, and once for each r after all the rows.
        self._in_pass: list[int] = []
        self._by_x: list[int] = []
        self._by_r: list[int] = []
        for number, (store, target) in enumerate(zip(writer.program.stores, writer.targets, strict=True)):
            moves = (target.loops | writer.varies[store.value]) & ALONG_R
            (self._by_r if after_rows[store.value] else self._in_pass if moves else self._by_x).append(number)
        self._recalled = self._values_to_recall()
        self._remembered = sorted(set().union(*self._recalled))

    def _values_to_recall(self) -> list[list[int]]:
        """By pass: the costly values that it reads back from an earlier one, such as a softmax's powers."""
        costly = self._costly_values()
        recalled: list[list[int]] = [[] for _ in self._passes]
        computed: set[int] = set()
        for number in self._passes:
            needed = set(self._needed_in(number))
            for each, instruction in reversed(list(enumerate(self._writer.program.instructions))):
                if each not in needed or "r0" not in self._writer.varies[each]:
                    continue
                if each in computed and each in costly:
                    recalled[number].append(each)
                else:
                    computed.add(each)
                    needed.update(inputs_of(instruction))
        return recalled

    def _costly_values(self) -> set[int]:
        """Those that take a transcendental function, or a load of one lane at a time, at each step of r."""
        writer, costly = self._writer, set[int]()
        for number, instruction in enumerate(writer.program.instructions):
            is_slow = _is_transcendental(instruction) or number in writer.scattered_loads
            if "r0" in writer.varies[number] and (is_slow or costly.intersection(inputs_of(instruction))):
                costly.add(number)
        return costly

    def write(self) -> None:
        writer, sums = self._writer, [each for each in self._accumulators if each.sums_rows]
        own = _count_tasks(writer, "tasks", "x", _ELEMENTS)
        if sums:
            self._allocate(sums, "tasks * r_group.steps")
        for value in self._remembered:
            vector = f"Vector<{element(writer.dtypes[value])}>"
            writer.line(f"auto* const rows{value} = allocate<{vector}>(runtime, tasks * r_group.steps);")
        with _tasks(writer, "tasks"):
            if sums:
                writer.line("Partial* const own = partials + task * r_group.steps;")
                writer.line("for (i64 step = 0; step < r_group.steps; ++step) own[step] = {};")
            with writer.loops("x", own, []):
                for number in self._passes:
                    active = [each for each in self._in(number) if not each.sums_rows]
                    for each in active:
                        writer.line(f"{each.type} {each.name};")
                    self._write_pass(number, "r_group.all()")
                    for each in active:
                        each.finish()
                writer.store(self._by_x)
        if sums:
            self._merge(sums, "r", "tasks", self._by_r)

    def write_split(self) -> None:
        """Each task reduces a chunk of r for a part of x, in the only pass."""
        writer = self._writer
        writer.line(f"const Split split(runtime, x_group.steps, r_group.steps, {_ELEMENTS});")
        self._allocate(self._accumulators, "split.chunks * x_group.steps")
        with _tasks(writer, "split.parts * split.chunks"):
            writer.line("const Range part = x_group.all().part(task % split.parts, split.parts);")
            writer.line("const Range chunk = r_group.all().part(task / split.parts, split.chunks);")
            writer.line("Partial* const own = partials + task / split.parts * x_group.steps;")
            writer.line("for (i64 step = part.begin; step < part.end; ++step) own[step] = {};")
            size = "kColumnSteps" if writer.along == "x" else "r_group.steps"
            with _blocks(writer, "chunk", size) as block, writer.loops("x", "part", []):
                for each in self._accumulators:
                    writer.line(f"auto {each.name} = own[x_step].{each.name};")
                self._write_pass(0, block)
                for each in self._accumulators:
                    writer.line(f"own[x_step].{each.name} = {each.name};")
        self._merge(self._accumulators, "x", "split.chunks", self._by_x)

    def _in(self, number: int) -> list[Accumulator]:
        return [each for each in self._accumulators if self._passes_before[each.input] == number]

    def _stores_in(self, number: int) -> list[int]:
        stores = self._writer.program.stores
        return [each for each in self._in_pass if self._passes_before[stores[each].value] == number]

    def _needed_in(self, number: int) -> list[int]:
        stored = (self._writer.program.stores[each].value for each in self._stores_in(number))
        return [*(each.input for each in self._in(number)), *stored]

    def _write_pass(self, number: int, steps: str) -> None:
        writer, recalled = self._writer, self._recalled[number]
        if needed := self._needed_in(number):
            with writer.loops("r", steps, needed):
                if writer.program.split and writer.along == "x":
                    writer.prefetch("kColumnSteps")
                for each in recalled:
                    writer.define(each, f"rows{each}[task * r_group.steps + r_step]")
                for accumulator in self._in(number):
                    accumulator.add("own[r_step]." if accumulator.sums_rows else "")
                writer.store(self._stores_in(number))
                for each in self._remembered:
                    if writer.has_written(each) and each not in recalled:
                        writer.line(f"rows{each}[task * r_group.steps + r_step] = v{each};")

    def _allocate(self, kept: Sequence[Accumulator], count: str) -> None:
        with self._writer.block("struct Partial", ";"):
            for each in kept:
                self._writer.line(f"{each.type} {each.name};")
        self._writer.line(f"Partial* const partials = allocate<Partial>(runtime, {count});")

    def _merge(self, kept: Sequence[Accumulator], group: str, count: str, stores: Sequence[int]) -> None:
        """Merges `count` partial results for each step of a group, in a fixed order, and stores."""
        writer = self._writer
        own = _count_tasks(writer, "mergers", group, f"{count} * {group}_extent")
        with _tasks(writer, "mergers"), writer.loops(group, own, []):
            writer.line(f"Partial merged = partials[{group}_step];")
            with writer.block(f"for (i64 other = 1; other < {count}; ++other)"):
                for each in kept:
                    theirs = f"partials[other * {group}_group.steps + {group}_step].{each.name}"
                    writer.line(f"merged.{each.name}.merge({theirs});")
            for each in kept:
                each.finish("merged.")
            writer.store(stores)
