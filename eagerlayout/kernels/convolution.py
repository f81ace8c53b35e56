"""Writes a 1x1 or depthwise convolution and its tail as one kernel. A program makes a tile of the result."""

from __future__ import annotations

from ..fusion.convolution import Convolution
from . import casts
from .codegen import Generated, assemble
from .tuning import Launch, depth_block
from .writer import Writer

# Beyond this, rows of taps are a loop, which keeps the code within the instruction cache.
MAX_UNROLLED_TAPS = 9


def generate(conv: Convolution, launch: Launch) -> Generated:
    writer = Writer(conv.tail)
    writer.pointer("image", conv.dtype)
    writer.integer("depth", vector=True)
    writer.pointer("weight", conv.dtype)
    if conv.has_bias:
        writer.pointer("bias", conv.dtype)
    for name in ("height", "width", "out_height", "out_width"):
        writer.integer(name)

    # Neighbouring programs read the same pixels, and so find them in the cache.
    writer.line(f"r_tiles = tl.cdiv(r_extent, {launch.r_block})")
    writer.line(
        f"x = tl.program_id(0) // r_tiles * {launch.x_block} + {writer.lanes(launch.x_block)}[:, None]"
    )
    writer.line(
        f"r = tl.program_id(0) % r_tiles * {launch.r_block} + {writer.lanes(launch.r_block)}[None, :]"
    )
    writer.split_index("x")
    writer.split_index("r")
    writer.line(f"total = tl.zeros([{launch.x_block}, {launch.r_block}], tl.float32)")
    (_add_up_taps if conv.depthwise else _multiply)(writer, conv, launch)
    if conv.has_bias:
        writer.line(f"total += {casts.loaded('tl.load(bias + r, r_mask)', conv.dtype)}")
    writer.define(0, casts.rounded("total", conv.dtype))
    writer.store(0)
    return assemble(writer, launch, ["convolution"])


def _locate_windows(writer: Writer, conv: Convolution) -> None:
    """Defines the row, the column and the address of each window's first pixel, which may be padding."""
    writer.line(f"top = x // out_width % out_height * {conv.stride[0]} - {conv.padding[0]}")
    writer.line(f"left = x % out_width * {conv.stride[1]} - {conv.padding[1]}")
    writer.line("corner = ((x // out_width // out_height * height + top) * width + left) * depth")


def _inside(row: str, column: str) -> str:
    return f"x_mask & ({row} >= 0) & ({row} < height) & ({column} >= 0) & ({column} < width)"


def _multiply(writer: Writer, conv: Convolution, launch: Launch) -> None:
    if conv.stride == (1, 1) and conv.padding == (0, 0):
        corner, inside = "x * depth", "x_mask"
    else:
        corner, inside = "corner", "inside"
        _locate_windows(writer, conv)
        writer.line(f"inside = {_inside('top', 'left')}")
    block = depth_block(conv)

    def add_products(k: str) -> None:
        writer.line(f"k = {k}")
        writer.line(
            f"pixels = tl.load(image + ({corner} + k[None, :]), {inside} & (k[None, :] < depth), 0.0)"
        )
        writer.line(
            "weights = tl.load(weight + (r * depth + k[:, None]), r_mask & (k[:, None] < depth), 0.0)"
        )
        writer.line("total = tl.dot(pixels, weights, total)")

    # Triton would set aside shared memory for three turns of a loop that has one.
    if conv.in_channels <= block:
        add_products(writer.lanes(block))
    else:
        with writer.loop("k_start", "0", "depth", block, launch.stages):
            add_products(f"k_start + {writer.lanes(block)}")


def _add_up_taps(writer: Writer, conv: Convolution, launch: Launch) -> None:
    rows, columns = conv.kernel
    _locate_windows(writer, conv)
    turns = "tl.static_range" if rows * columns <= MAX_UNROLLED_TAPS else "range"
    with writer.block(f"for i in {turns}({rows}):"), writer.block(f"for j in tl.static_range({columns}):"):
        writer.line(f"inside = {_inside('top + i', 'left + j')}")
        writer.line("pixels = tl.load(image + (corner + (i * width + j) * depth + r), inside & r_mask, 0.0)")
        writer.line(f"weights = tl.load(weight + ((i * {columns} + j) * depth + r), r_mask)")
        writer.line("total = tl.fma(pixels.to(tl.float32), weights.to(tl.float32), total)")
