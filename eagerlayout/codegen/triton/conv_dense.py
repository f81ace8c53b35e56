"""Writes the kernels of a dense convolution and of its two gradients, each as an implicit GEMM.

A thread block works within one group. An iteration of the K loop takes a block of channels under one filter
tap or, for the weight's gradient, a block of pixels.
"""

from __future__ import annotations

import math

from ...ir.convolution import Result, TritonConv
from . import casts
from .conv import NAMES, run_epilogue, start_tile, start_weight_gradient
from .loops import Generated, assemble
from .tuning import ITERATION_ELEMENTS, Launch, depth_block
from .writer import Writer

# The fewest rows that Hopper's tensor cores take at full speed.
TENSOR_CORE_ROWS = 64


def generate(conv: TritonConv, launch: Launch) -> Generated:
    return (_weight_gradient if conv.result == Result.WEIGHT_GRADIENT else _image)(conv, launch)


def _image(conv: TritonConv, launch: Launch) -> Generated:
    is_phased = conv.result == Result.INPUT_GRADIENT and conv.stride != (1, 1)
    writer = start_tile(
        conv, launch, "place" if is_phased else "x", math.prod(conv.stride) if is_phased else 1
    )
    transposes = _has_channels_in_rows(conv, launch)
    tile = [launch.r_block, launch.x_block] if transposes else [launch.x_block, launch.r_block]
    writer.line(f"total = tl.zeros({tile}, tl.float32)")
    if is_phased:
        _multiply_phase(writer, conv, launch)
    else:
        writer.split_index("x")
        _multiply(writer, conv, launch)
    if transposes:
        writer.line("total = tl.trans(total)")
    run_epilogue(writer, conv, "total")
    return assemble(writer, launch, [NAMES[conv.result]])


def _has_channels_in_rows(conv: TritonConv, launch: Launch) -> bool:
    """Whether to transpose the matrix product, so that the output's channels are its rows.

    A thread holds a quarter of the product's columns, but only a few of its rows. With the channels in
    columns, the epilogue's per-channel operands would take more registers than the accumulator does, and
    halve the occupancy.
    """
    return conv.reads_vectors and launch.r_block >= TENSOR_CORE_ROWS


def _is_pointwise(conv: TritonConv) -> bool:
    return conv.kernel == conv.stride == (1, 1) and conv.padding == (0, 0)


def _span(conv: TritonConv) -> str:
    """How many of a pixel's channels a thread block reads."""
    return str(conv.in_width) if conv.groups > 1 else "depth"


def _within(row: str, column: str) -> str:
    return f"({row} >= 0) & ({row} < height) & ({column} >= 0) & ({column} < width)"


def _add_products(
    writer: Writer, conv: TritonConv, launch: Launch, k: str, start: str, inside: str, tap: str = ""
) -> None:
    """Accumulates the channels `k` of the pixels at `start`, times one tap's weights."""
    lanes = writer.lanes(depth_block(conv))
    writer.line(f"k = {k} + {lanes}" if k else f"k = {lanes}")
    span, first, filters, columns = _span(conv), "", "k[:, None]", ("r", "r_extent")
    if conv.groups > 1:
        first = f"group * {span} + "
        filters, columns = f"({first}{filters})", ("r_in_group", str(conv.out_width))
    outer, inner, length = ("r", "k[:, None]", span) if conv.result == Result.OUTPUT else (filters, *columns)
    row = f"({outer} * {math.prod(conv.kernel)} + {tap})" if tap else outer
    writer.line(
        f"pixels = tl.load(image + ({start} + {first}k[None, :]), {inside} & (k[None, :] < {span}), 0.0)"
    )
    writer.line(
        f"weights = tl.load(weight + ({row} * {length} + {inner}), r_mask & (k[:, None] < {span}), 0.0)"
    )
    factors = (
        "tl.trans(weights), tl.trans(pixels)" if _has_channels_in_rows(conv, launch) else "pixels, weights"
    )
    writer.line(f"total = tl.dot({factors}, total)")


def _multiply(writer: Writer, conv: TritonConv, launch: Launch) -> None:
    # From a pixel of the input's gradient, each further tap belongs to an earlier window.
    onward, back = "+-" if conv.result == Result.OUTPUT else "-+"
    if _is_pointwise(conv):
        writer.line("start = x * depth")
    else:
        writer.line(f"row = x // out_width % out_height * {conv.stride[0]} {back} {conv.padding[0]}")
        writer.line(f"column = x % out_width * {conv.stride[1]} {back} {conv.padding[1]}")
        writer.line("start = ((x // out_width // out_height * height + row) * width + column) * depth")
    block, taps, columns = depth_block(conv), math.prod(conv.kernel), conv.kernel[1]
    if taps > 1:
        with writer.loop("iteration", "0", f"{taps} * tl.cdiv({_span(conv)}, {block})", 1, launch.stages):
            writer.line(f"tap = iteration % {taps}")
            writer.line(f"i, j = tap // {columns}, tap % {columns}")
            inside = f"x_mask & {_within(f'row {onward} i', f'column {onward} j')}"
            start = f"start {onward} (i * width + j) * depth"
            _add_products(writer, conv, launch, f"iteration // {taps} * {block}", start, inside, "tap")
        return
    writer.line("inside = x_mask" + ("" if _is_pointwise(conv) else f" & {_within('row', 'column')}"))
    # For a loop of one iteration, Triton would still reserve shared memory for three stages.
    if conv.in_width <= block:
        _add_products(writer, conv, launch, "", "start", "inside")
    else:
        with writer.loop("k_start", "0", _span(conv), block, launch.stages):
            _add_products(writer, conv, launch, "k_start", "start", "inside")


def _multiply_phase(writer: Writer, conv: TritonConv, launch: Launch) -> None:
    """A phase is a set of pixels that lie whole strides apart. The same taps, or none, reach them all."""
    (down, across), columns, block = conv.stride, conv.kernel[1], depth_block(conv)
    writer.line(f"bands, strips = tl.cdiv(out_height, {down}), tl.cdiv(out_width, {across})")
    writer.line("sample, band, strip = place // strips // bands, place // strips % bands, place % strips")
    writer.line(f"out_row = band * {down} + phase // {across}")
    writer.line(f"out_column = strip * {across} + phase % {across}")
    writer.line("x = (sample * out_height + out_row) * out_width + out_column")
    writer.line("x_mask = (place < x_extent) & (out_row < out_height) & (out_column < out_width)")
    sides = (("row", "band", "//"), ("column", "strip", "%"))
    for (side, index, part), taps, stride, padding in zip(
        sides, conv.kernel, conv.stride, conv.padding, strict=True
    ):
        writer.line(f"{side} = {index} + (phase {part} {across} + {padding}) // {stride}")
        writer.line(f"first_{side} = (phase {part} {across} + {padding}) % {stride}")
        writer.line(f"{side}s = ({taps + stride - 1} - first_{side}) // {stride}")
    writer.line("start = ((sample * height + row) * width + column) * depth")
    writer.line(f"iterations = rows * columns * tl.cdiv({_span(conv)}, {block})")
    # A pipelined loop computes its first addresses even if it has no iterations.
    writer.line("rows, columns = tl.maximum(rows, 1), tl.maximum(columns, 1)")
    with writer.loop("iteration", "0", "iterations", 1, launch.stages):
        writer.line("i, j = iteration // columns % rows, iteration % columns")
        writer.line(f"tap = (first_row + i * {down}) * {columns} + first_column + j * {across}")
        inside = f"x_mask & {_within('row - i', 'column - j')}"
        start = "start - (i * width + j) * depth"
        _add_products(writer, conv, launch, f"iteration // columns // rows * {block}", start, inside, "tap")


def _weight_gradient(conv: TritonConv, launch: Launch) -> Generated:
    """A thread block sums an x by k tile of one tap's weights, over a chunk r of the output's pixels."""
    side, taps, columns = launch.x_block, math.prod(conv.kernel), conv.kernel[1]
    block, is_split = ITERATION_ELEMENTS // side, launch.programs_per_multiprocessor > 0
    writer = start_weight_gradient(conv, is_split)
    writer.line(f"tap, square = tl.program_id(0) % {taps}, tl.program_id(0) // {taps}")
    writer.line(f"lanes = {writer.lanes(side)}")
    span, first = _span(conv), ""
    if conv.groups > 1:
        squares, first = -(-conv.in_width // side) * -(-conv.out_width // side), f"group * {span} + "
        writer.line(f"group, square = square // {squares}, square % {squares}")
    writer.line(f"x = square // tl.cdiv({span}, {side}) * {side} + lanes[:, None]")
    writer.line(f"k = square % tl.cdiv({span}, {side}) * {side} + lanes[None, :]")
    if conv.groups > 1:
        writer.line(f"x, x_mask = group * {conv.out_width} + x, x < {conv.out_width}")
    else:
        writer.split_index("x")
    writer.line(f"total = tl.zeros([{side}, {side}], tl.float32)")
    if is_split:
        writer.line("start = tl.program_id(1) * r_chunk")
    bounds = ("start", "tl.minimum(start + r_chunk, r_extent)") if is_split else ("0", "r_extent")
    with writer.loop("r_start", *bounds, block, launch.stages):
        writer.line(f"r = r_start + {writer.lanes(block)}")
        writer.split_index("r")
        pixel, inside = "r", "r_mask"
        if not _is_pointwise(conv):
            pixel, inside = "pixel", "inside"
            # Unsigned division takes half the instructions.
            writer.line("line = (r.to(tl.uint32) // out_width.to(tl.uint32)).to(tl.int32)")
            writer.line("sample = (line.to(tl.uint32) // out_height.to(tl.uint32)).to(tl.int32)")
            (down, across), (top, left) = conv.stride, conv.padding
            writer.line(f"row = (line - sample * out_height) * {down} + (tap // {columns} - {top})")
            writer.line(f"column = (r - line * out_width) * {across} + (tap % {columns} - {left})")
            writer.line(f"inside = r_mask & {_within('row', 'column')}")
            writer.line("pixel = (sample * height + row) * width + column")
        writer.line("grads = tl.load(grad + (r[None, :] * x_extent + x), x_mask & r_mask[None, :], 0.0)")
        wanted = f"{inside}[:, None] & (k < {span})"
        writer.line(f"pixels = tl.load(image + ({pixel}[:, None] * depth + {first}k), {wanted}, 0.0)")
        writer.line("total = tl.dot(grads, pixels, total)")

    def store(total: str) -> None:
        value = casts.to_store(total, conv.dtype)
        writer.line(f"tl.store(out + ((x * {taps} + tap) * {span} + k), {value}, x_mask & (k < {span}))")

    if not is_split:
        store("total")
        return assemble(writer, launch, [NAMES[conv.result]])
    # Split-K: each chunk stores its total, and the last to finish adds them up in a fixed order.
    writer.line("chunks = tl.num_programs(1)")
    writer.line(
        f"slots = partials.to(tl.pointer_type(tl.float32)) + tl.program_id(0) * chunks * {side * side}"
    )
    writer.line(f"slots += lanes[:, None] * {side} + lanes[None, :]")
    writer.line(f"tl.store(slots + tl.program_id(1) * {side * side}, total)")
    with writer.block("if rt.is_last(counters + tl.program_id(0), chunks):"):
        writer.line(f"merged = tl.zeros([{side}, {side}], tl.float32)")
        # Each load would otherwise wait for the one before it.
        unroll = 8 if side <= 64 else 1
        with writer.block(f"for chunk in tl.range(0, chunks, loop_unroll_factor={unroll}):"):
            writer.line(f'merged += tl.load(slots + chunk * {side * side}, cache_modifier=".cg")')
        store("merged")
    # A partial result's slot in the workspace has room for two floats.
    return assemble(writer, launch, [NAMES[conv.result]], partials=side // 2)
