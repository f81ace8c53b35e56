"""Launch settings, chosen from a kernel's structure alone. They come from `python -m bench.kernels`.

There is no autotuning, so a kernel always sums in the same order on the same kind of GPU.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ...ir.convolution import ITERATION_CHANNELS, TILE_CHANNELS, Result, TritonConv
from ...ir.program import Kind, Load, Program, Reduce, Stride

# Enough that every tile gets a thread block of its own.
UNLIMITED = 1 << 20
# Pipelined loads are staged in shared memory. Triton takes more besides, which `step_down` allows for.
STAGES = 3
MAX_STAGED_BYTES = 48 << 10
# For a dense convolution's weight gradient: the elements of each operand that one iteration reads, and
# the fewest iterations in a split-K chunk.
ITERATION_ELEMENTS = 1 << 13
CHUNK_ITERATIONS = 8
# Beyond this many weights, too few split-K partial sums would fit `Workspace` in csrc/device/lane.h.
MAX_SPLIT_WEIGHTS = 1 << 20
# `tl.dot` takes no shorter side, and a chunk of r must hold whole vectors.
MIN_SIDE = 16
# Rows up to this long get smaller thread blocks. From `python -m bench --models swin_t --profile`.
MAX_SHORT_ROW = 128


@dataclass(frozen=True)
class Launch:
    x_block: int
    r_block: int
    warps: int
    # How many thread blocks to aim for on each multiprocessor; 0 for one thread block for each tile of x.
    programs_per_multiprocessor: int = 0
    # Triton's `num_stages`: how many iterations of the main loop have their loads in flight at once.
    stages: int = 1
    # The least `x_block` and `r_block` with which the kernel is still right; None if they cannot change.
    smallest_tile: tuple[int, int] | None = None
    fewest_stages: int = 1


def step_down(launch: Launch) -> Launch | None:
    """What to try next on a GPU with too little shared memory: a stage fewer, or else half the tile."""
    if launch.stages > launch.fewest_stages:
        return replace(launch, stages=launch.stages - 1)
    least_x, least_r = launch.smallest_tile or (launch.x_block, launch.r_block)
    if launch.r_block > least_r and (launch.r_block > launch.x_block or launch.x_block <= least_x):
        return replace(launch, r_block=launch.r_block // 2)
    return replace(launch, x_block=launch.x_block // 2) if launch.x_block > least_x else None


def choose(program: Program) -> Launch:
    holds_rows = program.kind == Kind.ROWS and program.width > 0
    return replace(_for_program(program), smallest_tile=(1, program.width if holds_rows else MIN_SIDE))


def _for_program(program: Program) -> Launch:
    if program.kind == Kind.FLAT:
        return Launch(1024, 1, 4)
    if program.kind == Kind.TILED:
        loads = (each.address for each in program.instructions if isinstance(each, Load))
        addresses = [*loads, *(store.address for store in program.stores)]
        transposes = any(each.x[0] == Stride.UNIT and any(each.r) for each in addresses)
        width = min(program.width, 64) if transposes else program.width
        return Launch((4096 if transposes else 2048) // width, width, 8, UNLIMITED)
    if program.kind == Kind.COLUMNS:
        return _for_columns(program)
    if program.split:
        return Launch(1, 4096, 8, 4)
    if not program.width:
        return _pipelined(Launch(1, 2048, 8), program)
    if program.row_sums:
        elements = max(program.width, 2048)
        return _pipelined(Launch(elements // program.width, program.width, elements // 512, 8), program)
    if program.width <= MAX_SHORT_ROW:
        return Launch(512 // program.width, program.width, 2)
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
    reductions = [each.primitive.name for each in program.instructions if isinstance(each, Reduce)]
    # Variances are slow to merge, so they get few chunks. Several sums at once need the registers.
    if "var" in reductions or "welford_mean" in reductions:
        return _pipelined(Launch(width, 4096 // width, 8, 2), program)
    return Launch(width, (4096 if len(reductions) == 1 else 2048) // width, 8, 4)


def for_convolution(conv: TritonConv) -> Launch:
    """`python -m bench.conv_sweep --epilogues` times these against the libraries."""
    # A loop of one stage is written as a plain `range`, which Triton gives three stages if it has a `tl.dot`.
    launch = replace(_for_triton_conv(conv), fewest_stages=2)
    if conv.result != Result.WEIGHT_GRADIENT:
        return replace(launch, smallest_tile=(MIN_SIDE, MIN_SIDE))
    # Each tile along x takes a counter from the workspace, and a dense kernel's chunks are whole iterations.
    smallest = (launch.x_block, MIN_SIDE) if conv.depthwise else (min(launch.x_block, 64), launch.r_block)
    return replace(launch, smallest_tile=smallest)


def _for_triton_conv(conv: TritonConv) -> Launch:
    channels = conv.out_width
    if conv.depthwise:
        width = 8 if channels <= 8 else 32 if 3 * (-channels % 32) <= channels else 16
        if conv.result == Result.WEIGHT_GRADIENT:
            return Launch(width, 1024 // width, 4, 8)
        # Four channels of one strip for each thread. Eight would take so many registers that loads stall.
        width = 64 if channels % 64 == 0 else width
        return Launch(512 // width, width, 4)
    if conv.result == Result.WEIGHT_GRADIENT:
        return _for_dense_weight_gradient(conv)
    depth = depth_block(conv)
    iterations = -(-conv.in_width // depth) * math.prod(conv.kernel)
    # With one iteration the stores dominate, and a tile's unused columns cost as much as the rest. With more
    # the loads dominate, and each further tile of channels repeats them.
    if channels <= (64 if iterations == 1 else 128):
        width = max(1 << (channels - 1).bit_length(), TILE_CHANNELS)
    else:
        width = 128 if (7 if iterations == 1 else 3) * (-channels % 128) <= channels else 64
    if iterations == 1:
        return Launch(64 if width == 128 else 128, width, 4)
    return Launch(128, width, 8 if width * depth == 128 * 64 else 4, stages=min(iterations, STAGES))


def _for_dense_weight_gradient(conv: TritonConv) -> Launch:
    def weights(side: int) -> int:
        squares = -(-conv.in_width // side) * -(-conv.out_width // side) * math.prod(conv.kernel)
        return conv.groups * squares * side * side

    # Large tiles of weights load less, but leave more partial sums to merge. That is too costly for a layer
    # with few tiles, each split into many chunks, and for a small 1x1 layer of stride 1.
    is_short = conv.kernel == conv.stride == (1, 1) and weights(64) <= MAX_SPLIT_WEIGHTS
    fills = conv.in_width % 128 == conv.out_width % 128 == 0 and weights(128) >= 8 * 128 * 128
    side = 128 if fills and not is_short else 64
    if conv.groups > 1 and max(conv.in_width, conv.out_width) <= TILE_CHANNELS:
        side = TILE_CHANNELS
    programs = 2 if weights(side) <= MAX_SPLIT_WEIGHTS else 0
    return Launch(side, CHUNK_ITERATIONS * ITERATION_ELEMENTS // side, max(side // 16, 4), programs, STAGES)


def depth_block(conv: TritonConv) -> int:
    """How many input channels a dense convolution takes in each iteration."""
    return 32 if conv.in_width <= 32 or 64 < conv.in_width <= 96 else ITERATION_CHANNELS


def for_interpreter(launch: Launch, program: Program) -> Launch:
    """Widens the tiles: the interpreter pays for each thread block and iteration, whatever its size."""
    if program.row_sums:
        # Enough thread blocks for two of the groups in row_sums.py.
        return Launch(launch.x_block, launch.r_block, launch.warps, 10)
    x_block = launch.x_block * (4 if program.split else 16)
    return Launch(x_block, launch.r_block, launch.warps, launch.programs_per_multiprocessor)
