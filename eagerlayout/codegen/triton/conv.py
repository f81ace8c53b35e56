"""What the kernels in conv_dense.py and conv_depthwise.py share.

A kernel reads `image`, which is channels-last and `height` by `width` by `depth`, for each position of a
result that is `out_height` by `out_width`. A thread block computes a tile of positions, along x, by channels,
along r. For the input's gradient, `image` is the output's gradient. A *tap* is one position in the filter.

`TritonConv::run` in csrc/ops/conv/triton_conv.cpp passes the arguments, in the order declared here.
"""

from __future__ import annotations

import math
from dataclasses import replace

from ...ir.convolution import Result, TritonConv
from ...ir.program import VECTOR, Group
from . import casts
from .tuning import Launch
from .writer import Writer

NAMES = {
    Result.OUTPUT: "convolution",
    Result.INPUT_GRADIENT: "convolution_input_gradient",
    Result.WEIGHT_GRADIENT: "convolution_weight_gradient",
}


def _vector(channels: int) -> int:
    """How many neighbouring channels a thread may load at once."""
    return math.gcd(channels, VECTOR)


def _declare_operands(writer: Writer, conv: TritonConv, other: str) -> None:
    writer.pointer("image", conv.dtype)
    writer.multiple("depth", _vector(conv.in_width))
    writer.pointer(other, conv.dtype)
    if conv.has_bias:
        writer.pointer("bias", conv.dtype)
    for name in ("height", "width", "out_height", "out_width"):
        writer.integer(name)


def start_tile(conv: TritonConv, launch: Launch, position: str, phases: int = 1) -> Writer:
    """Writes the tile's indices: `position`, r with its mask and, if `phases` is above one, `phase`."""
    writer = Writer(conv.epilogue, _vector(conv.out_width))
    _declare_operands(writer, conv, "weight")
    # Neighbouring thread blocks read the same pixels, and so find them in the cache.
    is_grouped, group_tiles = conv.out_width < conv.out_channels, -(-conv.out_width // launch.r_block)
    writer.line(
        f"r_tiles = {conv.groups * group_tiles if is_grouped else f'tl.cdiv(r_extent, {launch.r_block})'}"
    )
    x_lanes, r_lanes = writer.lanes(launch.x_block), writer.lanes(launch.r_block)
    tile = "tl.program_id(0) // r_tiles"
    if phases > 1:
        writer.line(f"phase = {tile} % {phases}")
        tile += f" // {phases}"
    writer.line(f"{position} = {tile} * {launch.x_block} + {x_lanes}[:, None]")
    if is_grouped:
        writer.line(f"group = tl.program_id(0) % r_tiles // {group_tiles}")
        writer.line(f"r_in_group = tl.program_id(0) % {group_tiles} * {launch.r_block} + {r_lanes}[None, :]")
        writer.line(f"r = group * {conv.out_width} + r_in_group")
        writer.line(f"r_mask = r_in_group < {conv.out_width}")
    else:
        writer.line(f"r = tl.program_id(0) % r_tiles * {launch.r_block} + {r_lanes}[None, :]")
        writer.split_index("r")
    return writer


def start_weight_gradient(conv: TritonConv, is_split: bool) -> Writer:
    """The output's channels lie along x and its positions along r, which split-K cuts into chunks."""
    channels, positions = Group(1, vector=True), Group(1, vector=False)
    program = replace(conv.epilogue, x=channels, r=positions, instructions=(), stores=())
    writer = Writer(program, _vector(conv.out_width))
    writer.pointer("out", conv.dtype)
    _declare_operands(writer, conv, "grad")
    if is_split:
        writer.integer("r_chunk")
        writer.add_workspace()
    return writer


def run_epilogue(writer: Writer, conv: TritonConv, total: str) -> None:
    """Adds the bias to the accumulator `total`, applies the epilogue, and stores the pixels x."""
    if conv.has_bias:
        writer.line(f"{total} += {casts.loaded('tl.load(bias + r, r_mask)', conv.dtype)}")
    # A kernel may run its epilogue several times, so per-channel operands are loaded once, outside it.
    for number, groups in enumerate(writer.groups):
        if "x" not in groups:
            writer.value(number)
    with writer.scope():
        writer.define(0, casts.rounded(total, conv.dtype))
        writer.store(0)
