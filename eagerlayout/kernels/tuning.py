"""Launch settings, chosen from a kernel's structure alone. They come from `python -m bench.kernels`.

Nothing is timed at run time, so the same program always sums in the same order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..fusion.convolution import Convolution
from ..fusion.program import Kind, Load, Program, Reduce

# Enough that every tile gets a program of its own.
UNLIMITED = 1 << 20
# Loads that are under way wait in shared memory, of which every GPU has this much to give.
STAGES = 3
MAX_STAGED_BYTES = 48 << 10


@dataclass(frozen=True)
class Launch:
    x_block: int
    r_block: int
    warps: int
    # How many programs to aim for on each multiprocessor; 0 for one program for each block of x.
    programs_per_multiprocessor: int = 0
    # How many turns of the main loop have their loads under way at once.
    stages: int = 1


def choose(program: Program) -> Launch:
    if program.kind == Kind.FLAT:
        return Launch(1024, 1, 4)
    if program.kind == Kind.TILED:
        return Launch(64, 64, 8, UNLIMITED)
    if program.kind == Kind.COLUMNS:
        return _for_columns(program)
    if program.split:
        return Launch(1, 4096, 8, 4)
    if not program.width:
        return _pipelined(Launch(1, 2048, 8), program)
    if program.row_sums:
        elements = max(program.width, 2048)
        return _pipelined(Launch(elements // program.width, program.width, elements // 512, 8), program)
    elements = max(program.width, 1024)
    return Launch(elements // program.width, program.width, max(elements // 512, 4))


def _pipelined(launch: Launch, program: Program) -> Launch:
    tile_bytes = sum(
        launch.x_block * launch.r_block * each.dtype.itemsize
        for each in program.instructions
        if isinstance(each, Load) and any(each.address.r) and (any(each.address.x) or not program.row_sums)
    )
    return replace(launch, stages=STAGES) if (STAGES - 1) * tile_bytes <= MAX_STAGED_BYTES else launch


def _for_columns(program: Program) -> Launch:
    if not program.width:
        return Launch(1024, 1, 4)
    width = min(program.width, 64)
    if not program.split:
        return Launch(width, 2048 // width, 8)
    reductions = [each.primitive.expression for each in program.instructions if isinstance(each, Reduce)]
    # Variances are slow to merge, so they get few chunks. Several sums at once need the registers.
    if "var" in reductions:
        return _pipelined(Launch(width, 4096 // width, 8, 2), program)
    return Launch(width, (4096 if len(reductions) == 1 else 2048) // width, 8, 4)


def for_convolution(conv: Convolution) -> Launch:
    """From register and shared memory use alone; `python -m bench.conv_sweep --epilogues` times them."""
    if conv.depthwise:
        width = _tile_width(conv.out_channels, (64, 32))
        return Launch(4096 // width, width, 4)
    width = _tile_width(conv.out_channels, (128, 64, 32))
    turns = -(-conv.in_channels // depth_block(conv))
    return Launch(128, width, 8 if width == 128 else 4, stages=min(turns, STAGES))


def depth_block(conv: Convolution) -> int:
    """How many input channels a 1x1 convolution takes in each turn."""
    return _tile_width(conv.in_channels, (64, 32))


def _tile_width(length: int, widths: Sequence[int]) -> int:
    """The first width that wastes at most a quarter of its tiles, or else the last."""
    return next((width for width in widths if 3 * (-length % width) <= length), widths[-1])


def for_interpreter(launch: Launch, program: Program) -> Launch:
    """The interpreter pays for each program and each turn of a loop, whatever its size."""
    if program.row_sums:
        # Enough programs for two groups.
        return Launch(launch.x_block, launch.r_block, launch.warps, 10)
    x_block = launch.x_block * (4 if program.split else 16)
    return Launch(x_block, launch.r_block, launch.warps, launch.programs_per_multiprocessor)
