"""Writes the kernels of a 1x1 convolution and of its input's gradient, and what depthwise ones share.

A kernel reads `image`, which is channels-last and `height` by `width` by `depth`, for each position of a
result that is `out_height` by `out_width`. A program makes a tile of positions, along x, by channels, along
r. For the input's gradient, `image` is the output's gradient.
"""

from __future__ import annotations

from ..fusion.convolution import Convolution, Result
from . import casts
from .codegen import Generated, assemble
from .tuning import Launch, depth_block
from .writer import Writer

NAMES = {
    Result.OUTPUT: "convolution",
    Result.INPUT_GRADIENT: "convolution_input_gradient",
    Result.WEIGHT_GRADIENT: "convolution_weight_gradient",
}


def generate(conv: Convolution, launch: Launch) -> Generated:
    writer = start_tile(conv, launch, "x")
    writer.split_index("x")
    writer.line(f"total = tl.zeros([{launch.x_block}, {launch.r_block}], tl.float32)")
    _multiply(writer, conv, launch)
    run_tail(writer, conv, "total")
    return assemble(writer, launch, [NAMES[conv.result]])


def declare_operands(writer: Writer, conv: Convolution, other: str) -> None:
    writer.pointer("image", conv.dtype)
    writer.integer("depth", vector=True)
    writer.pointer(other, conv.dtype)
    if conv.has_bias:
        writer.pointer("bias", conv.dtype)
    for name in ("height", "width", "out_height", "out_width"):
        writer.integer(name)


def start_tile(conv: Convolution, launch: Launch, position: str) -> Writer:
    """Defines `position`, and r with its mask."""
    writer = Writer(conv.tail, conv.vector)
    declare_operands(writer, conv, "weight")
    # Neighbouring programs read the same pixels, and so find them in the cache.
    writer.line(f"r_tiles = tl.cdiv(r_extent, {launch.r_block})")
    x_lanes, r_lanes = writer.lanes(launch.x_block), writer.lanes(launch.r_block)
    writer.line(f"{position} = tl.program_id(0) // r_tiles * {launch.x_block} + {x_lanes}[:, None]")
    writer.line(f"r = tl.program_id(0) % r_tiles * {launch.r_block} + {r_lanes}[None, :]")
    writer.split_index("r")
    return writer


def run_tail(writer: Writer, conv: Convolution, total: str) -> None:
    """Takes the sums for the pixels x through the bias and the tail, and stores them."""
    if conv.has_bias:
        writer.line(f"{total} += {casts.loaded('tl.load(bias + r, r_mask)', conv.dtype)}")
    with writer.scope():
        writer.define(0, casts.rounded(total, conv.dtype))
        writer.store(0)


def _multiply(writer: Writer, conv: Convolution, launch: Launch) -> None:
    if conv.stride == (1, 1) and conv.padding == (0, 0):
        pixel, inside = "x", "x_mask"
    else:
        pixel, inside = "((x // out_width // out_height * height + row) * width + column)", "inside"
        writer.line(f"row = x // out_width % out_height * {conv.stride[0]} - {conv.padding[0]}")
        writer.line(f"column = x % out_width * {conv.stride[1]} - {conv.padding[1]}")
        writer.line("inside = x_mask & (row >= 0) & (row < height) & (column >= 0) & (column < width)")
    writer.line(f"start = {pixel} * depth")
    block = depth_block(conv)
    place = "r * depth + k[:, None]" if conv.result == Result.OUTPUT else "k[:, None] * r_extent + r"

    def add_products(k: str) -> None:
        writer.line(f"k = {k}")
        writer.line(f"pixels = tl.load(image + (start + k[None, :]), {inside} & (k[None, :] < depth), 0.0)")
        writer.line(f"weights = tl.load(weight + ({place}), r_mask & (k[:, None] < depth), 0.0)")
        writer.line("total = tl.dot(pixels, weights, total)")

    # Triton would set aside shared memory for three turns of a loop that has one.
    if conv.in_channels <= block:
        add_products(writer.lanes(block))
    else:
        with writer.loop("k_start", "0", "depth", block, launch.stages):
            add_products(f"k_start + {writer.lanes(block)}")
