"""Writes a kernel that reduces each row and also sums across rows, as a norm's backward pass does.

The thread blocks take tiles of rows round-robin, and keep running totals in registers. In each group of
`GROUP_SIZE` thread blocks, the last to finish adds up the group's totals. The last of those adds up the
groups'. The order of the additions is fixed.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ...ir.program import SumOfRows
from .casts import rounded
from .tuning import Launch
from .writer import Writer

# kGroupSize in csrc/device/grid.cpp.
GROUP_SIZE = 16


def write(
    writer: Writer, launch: Launch, sums: Mapping[int, SumOfRows], write_rows: Callable[[], None]
) -> None:
    """`write_rows` writes all that the kernel does with one tile of rows."""
    _write_loop(writer, launch, sums, write_rows)
    writer.line("programs = tl.num_programs(0)")
    writer.line(f"groups = (programs + {GROUP_SIZE - 1}) // {GROUP_SIZE}")
    writer.line(f"group = tl.program_id(0) // {GROUP_SIZE}")
    writer.line(f"members = tl.minimum(programs - group * {GROUP_SIZE}, {GROUP_SIZE})")
    for slot, number in enumerate(sums):
        start = f"partials.to(tl.pointer_type(tl.float32)) + {slot} * (programs + groups) * r_extent"
        writer.line(f"slots{number} = {start} + r")
        total = f"tl.sum(tile{number}, 0, keep_dims=True)"
        writer.line(f"tl.store(slots{number} + tl.program_id(0) * r_extent, {total}, r_mask)")
    with writer.block("if rt.is_last(counters + 1 + group, members):"):
        for number in sums:
            total = f"rt.add_rows(slots{number} + group * {GROUP_SIZE} * r_extent, members, r_extent, r_mask)"
            writer.line(f"tl.store(slots{number} + (programs + group) * r_extent, {total}, r_mask)")
        with writer.block("if rt.is_last(counters, groups):"):
            for number, instruction in sums.items():
                total = f"rt.add_rows(slots{number} + programs * r_extent, groups, r_extent, r_mask)"
                writer.define(number, rounded(total, instruction.primitive.dtype))
            for number, store in enumerate(writer.program.stores):
                if writer.after_rows[store.value]:
                    writer.store(number)


def _write_loop(
    writer: Writer, launch: Launch, sums: Mapping[int, SumOfRows], write_rows: Callable[[], None]
) -> None:
    writer.line(f"r = {writer.lanes(launch.r_block)}[None, :]")
    writer.split_index("r")
    for number in sums:
        writer.line(f"tile{number} = tl.zeros([{launch.x_block}, {launch.r_block}], tl.float32)")
    first, step = f"{writer.program_id()} * {launch.x_block}", f"tl.num_programs(0) * {launch.x_block}"
    with writer.loop("x_start", first, "x_extent", step, launch.stages):
        writer.line(f"x = x_start + tl.arange(0, {launch.x_block})[:, None]")
        writer.split_index("x")
        write_rows()
        for number, instruction in sums.items():
            writer.value(instruction.input)
            operand = writer.operand(instruction.primitive, 0, instruction.input)
            writer.line(f"tile{number} += tl.where(x_mask, {operand}, 0)")
