"""Turns a `Program` into a Triton kernel: the loops around what `Writer` and `Reducer` write."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...ir.program import Group, Kind, Program, Reduce, inputs_of
from ..source import KernelSource, kernel_name
from . import row_sums
from .online_softmax import shortcut_for
from .reductions import MOMENTS, Moments, Reducer
from .tuning import Launch
from .writer import Writer

# `Workspace` in csrc/device/lane.h has room for this many partial results for each x.
MAX_PARTIALS = 32


@dataclass(frozen=True)
class Generated:
    source: KernelSource
    launch: Launch
    sums_rows: bool
    partials: int
    ops: int
    reads_table: bool = False


def generate(program: Program, launch: Launch) -> Generated:
    writer = Writer(program)
    reducers = _reducers(writer, launch)
    sums = program.row_sums
    partials = sum(len(reducer.fields) for reducer in reducers) if program.split else len(sums)
    if partials > MAX_PARTIALS:
        raise ValueError(f"a kernel may split {MAX_PARTIALS} reductions, but this one has {partials}")
    if sums:
        row_sums.write(writer, launch, sums, lambda: _write_passes(writer, launch, reducers))
    elif program.kind == Kind.FLAT:
        _write_indices(writer, launch)
        # A load could not move ahead of a store, which may have the same address.
        for store in program.stores:
            writer.value(store.value)
        for number in range(len(program.stores)):
            writer.store(number)
    else:
        _write_indices(writer, launch)
        _write_passes(writer, launch, reducers)
    if partials:
        writer.add_workspace()
    return assemble(writer, launch, partials=partials)


def assemble(writer: Writer, launch: Launch, first_ops: Sequence[str] = (), partials: int = 0) -> Generated:
    """Makes a function of what has been written, named after its ops."""
    program = writer.program
    ops = [*first_ops, *program.ops]
    name = kernel_name(ops)
    header = f"@triton.jit\ndef {name}({', '.join(parameter.name for parameter in writer.parameters)}):"
    text = "\n".join([header, *writer.lines, ""])
    source = KernelSource(name, text, tuple(writer.parameters), launch.warps)
    return Generated(source, launch, bool(program.row_sums), partials, len(ops) or 1)


def _reducers(writer: Writer, launch: Launch) -> list[Reducer]:
    reducers: list[Reducer] = []
    moments_of: dict[int, Moments] = {}
    for number, instruction in enumerate(writer.program.instructions):
        if not isinstance(instruction, Reduce):
            continue
        arguments = (writer, launch, number, instruction)
        if instruction.primitive.name not in MOMENTS:
            reducers.append(shortcut_for(*arguments) or Reducer(*arguments))
        elif instruction.input in moments_of:
            moments_of[instruction.input].results.append(number)
        else:
            moments_of[instruction.input] = Moments(*arguments)
            reducers.append(moments_of[instruction.input])
    return reducers


def _is_persistent(program: Program) -> bool:
    return program.kind == Kind.ROWS and program.width > 0


def _write_indices(writer: Writer, launch: Launch) -> None:
    program = writer.program
    shape = "" if program.kind == Kind.FLAT else "[:, None]"
    writer.line(f"x = {writer.program_id()} * {launch.x_block} + tl.arange(0, {launch.x_block}){shape}")
    writer.split_index("x")
    if program.kind == Kind.FLAT:
        return
    lanes = f"{writer.lanes(launch.r_block)}[None, :]"
    if _is_persistent(program):
        writer.line(f"r = {lanes}")
        writer.split_index("r")
        return
    writer.line(f"lanes = {lanes}")
    if launch.programs_per_multiprocessor:
        writer.integer("r_chunk", vector=True)
        writer.line("start = tl.program_id(1) * r_chunk")
        writer.line("stop = tl.minimum(start + r_chunk, r_extent)")
    else:
        writer.line("start = 0")
        writer.line("stop = r_extent")


def _write_passes(writer: Writer, launch: Launch, reducers: Sequence[Reducer]) -> None:
    """Writes the passes over r. Work that needs a reduction's result goes in the pass after it."""
    program = writer.program
    read_by = {number: reducer.input for reducer in reducers for number in reducer.results}
    passes_before: list[int] = []
    for number, instruction in enumerate(program.instructions):
        inputs = [read_by[number]] if number in read_by else inputs_of(instruction)
        passes_before.append(max((passes_before[input] for input in inputs), default=0) + (number in read_by))
    by_row = [number for number, store in enumerate(program.stores) if not writer.after_rows[store.value]]
    along_r = [number for number in by_row if writer.store_varies_along_r(number)]
    last = [number for number in by_row if number not in along_r]

    def finish_stores() -> None:
        for number in last:
            writer.store(number)

    for this_pass in range(max(passes_before) + 1):
        active = [reducer for reducer in reducers if passes_before[reducer.input] == this_pass]
        stores = [number for number in along_r if passes_before[program.stores[number].value] == this_pass]
        if _is_persistent(program):
            for number in stores:
                writer.store(number)
            for reducer in active:
                reducer.persistent()
        elif active or stores:
            _write_loop(writer, launch, active, stores)
        if program.split:
            _leave_partials(writer, active)
            with writer.block("if rt.is_last(counters + tl.program_id(0), chunks):"):
                # The rest of the GPU is idle by now, so these loads overlap with the merge's. Triton 3.6
                # rejects some kernels if the values themselves all come before the first store.
                for number in last:
                    writer.load_for(program.stores[number].value)
                _merge_partials(writer, launch, active)
                finish_stores()
            return
        for reducer in active:
            reducer.finish()
    finish_stores()


def _write_loop(writer: Writer, launch: Launch, reducers: Sequence[Reducer], stores: Sequence[int]) -> None:
    counts = any(isinstance(reducer, Moments) for reducer in reducers)
    for number in [
        *(reducer.input for reducer in reducers),
        *(writer.program.stores[n].value for n in stores),
    ]:
        writer.hoist(number)
    for reducer in reducers:
        reducer.before_loop()
    if counts:
        writer.line("iteration = tl.zeros([], tl.int32)")
    # A mask that may end anywhere rules out vector loads, so unaligned rows mask only their last iteration.
    spans = [("start", "stop", True)]
    if writer.program.kind == Kind.ROWS and writer.program.r == Group(1, vector=False):
        writer.line(f"whole = stop // {launch.r_block} * {launch.r_block}")
        spans = [("start", "whole", False), ("whole", "stop", True)]
    for start, stop, masked in spans:
        with writer.loop("r_start", start, stop, launch.r_block, launch.stages):
            writer.line("r = r_start + lanes")
            if masked:
                writer.split_index("r")
            else:
                writer.line(f"r_mask = tl.full([1, {launch.r_block}], True, tl.int1)")
            if counts:
                writer.line("iteration += 1")
            for reducer in reducers:
                reducer.in_loop()
            for number in stores:
                writer.store(number)
    if counts:
        writer.line(f"lane_counts = (stop - start - lanes + {launch.r_block - 1}) // {launch.r_block}")
    for reducer in reducers:
        reducer.after_loop()


def _leave_partials(writer: Writer, reducers: Sequence[Reducer]) -> None:
    """Each chunk of a split reduction stores its result. The last to finish merges them in a fixed order."""
    writer.line("chunks = tl.num_programs(1)")
    fields = [(reducer, field) for reducer in reducers for field in reducer.fields]
    for slot, (reducer, field) in enumerate(fields):
        name = reducer.name(field)
        writer.line(
            f"{name}_slots = (partials + {slot} * chunks * x_extent).to(tl.pointer_type({reducer.type}))"
        )
        writer.line(f"tl.store({name}_slots + (tl.program_id(1) * x_extent + x), {name}, x_mask)")


def _merge_partials(writer: Writer, launch: Launch, reducers: Sequence[Reducer]) -> None:
    counts = any(isinstance(reducer, Moments) for reducer in reducers)
    for reducer in reducers:
        reducer.before_loop()
    if counts:
        writer.line("lane_counts = tl.zeros_like(lanes)")
    with writer.block(f"for first_chunk in range(0, chunks, {launch.r_block}):"):
        writer.line("chunk = first_chunk + lanes")
        writer.line("chunk_mask = x_mask & (chunk < chunks)")
        if counts:
            size = "tl.minimum(r_chunk, r_extent - chunk * r_chunk)"
            writer.line(f"chunk_counts = tl.where(chunk < chunks, {size}, 0)")
            writer.line("lane_counts += chunk_counts")
        for reducer in reducers:
            place = '(chunk * x_extent + x), chunk_mask, cache_modifier=".cg"'
            reducer.in_merge(
                {field: f"tl.load({reducer.name(field)}_slots + {place})" for field in reducer.fields}
            )
    for reducer in reducers:
        reducer.after_merge()
        reducer.finish()
