"""Writes the kernels of a depthwise convolution and of its two gradients.

Each lane takes a *strip*: some pixels of the result, one below the other. Their windows overlap, so most of
what is loaded from `image` serves several of them.
"""

from __future__ import annotations

from collections import defaultdict

from ...ir.convolution import Result, TritonConv
from . import casts
from .conv import NAMES, run_epilogue, start_tile, start_weight_gradient
from .loops import Generated, assemble
from .tuning import Launch
from .writer import Writer

# kStripRows in csrc/ops/conv/triton_conv.cpp, which admits only the vertical strides that divide it.
STRIP_ROWS = 8


def generate(conv: TritonConv, launch: Launch) -> Generated:
    return (_weight_gradient if conv.result == Result.WEIGHT_GRADIENT else _image)(conv, launch)


def _uses_of_rows(conv: TritonConv) -> dict[int, list[tuple[int, int]]]:
    """By row of `image`, counted from `top`: the strip's pixels that it serves, each with its row of taps."""
    stride, padding = conv.stride[0], conv.padding[0]
    uses = defaultdict(list)
    for pixel in range(STRIP_ROWS):
        for tap in range(conv.kernel[0]):
            if conv.result != Result.INPUT_GRADIENT:
                uses[pixel * stride + tap - padding].append((pixel, tap))
            elif (pixel + padding - tap) % stride == 0:
                uses[(pixel + padding - tap) // stride].append((pixel, tap))
    return dict(sorted(uses.items()))


def _locate_strips(writer: Writer, conv: TritonConv, strip: str, channel: str) -> None:
    """Defines each strip's `first` pixel in the result, and its `corner` in `image`, at `top` and `left`."""
    (down, across), padding = conv.stride, conv.padding[1]
    writer.line(f"bands = tl.cdiv(out_height, {STRIP_ROWS})")
    writer.line(f"column = {strip} % out_width")
    writer.line(f"row = {strip} // out_width % bands * {STRIP_ROWS}")
    writer.line(f"sample = {strip} // out_width // bands")
    writer.line("first = (sample * out_height + row) * out_width + column")
    if conv.result == Result.INPUT_GRADIENT:
        writer.line(f"top = row // {down}")
        writer.line(f"left = (column + {padding}) // {across}")
    else:
        writer.line(f"top = row * {down}")
        writer.line(f"left = column * {across} - {padding}")
    writer.line(f"corner = image + (((sample * height + top) * width + left) * depth + {channel})")


def _load_pixels(writer: Writer, row: int, step: str) -> None:
    """Loads what lies `row` below the corner and `step` to its right, for the lanes in `column_mask`."""
    inside = f"column_mask & (top >= {-row})" if row < 0 else "column_mask"
    address = f"corner + ({row} * width + {step}) * depth"
    writer.line(f"pixels = tl.load({address}, {inside} & (top + {row} < height), 0.0).to(tl.float32)")


def _clear(writer: Writer, launch: Launch, count: int) -> None:
    for number in range(count):
        writer.line(f"total{number} = tl.zeros([{launch.x_block}, {launch.r_block}], tl.float32)")


def _image(conv: TritonConv, launch: Launch) -> Generated:
    writer = start_tile(conv, launch, "strip")
    writer.line("strip_mask = strip < x_extent")
    _locate_strips(writer, conv, "strip", "r")
    _clear(writer, launch, STRIP_ROWS)
    (rows, columns), across = conv.kernel, conv.stride[1]
    iterations, step, tap, tap_mask = columns, "j", "j", "r_mask"
    if conv.result == Result.INPUT_GRADIENT:
        # From the last window that covers the pixel, each step back is one stride further into a window.
        iterations, step = -(-columns // across), "-j"
        if across > 1:
            tap, tap_mask = (
                f"(column + {conv.padding[1]}) % {across} + j * {across}",
                f"r_mask & (tap < {columns})",
            )
    with writer.block(f"for j in range({iterations}):"):
        writer.line(f"tap = {tap}")
        writer.line(f"tap_mask = {tap_mask}")
        writer.line(f"column_mask = strip_mask & tap_mask & (left + {step} >= 0) & (left + {step} < width)")
        for i in range(rows):
            address = f"weight + ((tap + {i * columns}) * depth + r)"
            writer.line(f"weights{i} = tl.load({address}, tap_mask, 0.0).to(tl.float32)")
        for row, uses in _uses_of_rows(conv).items():
            _load_pixels(writer, row, step)
            for pixel, i in uses:
                writer.line(f"total{pixel} = tl.fma(pixels, weights{i}, total{pixel})")
    for pixel in range(STRIP_ROWS):
        writer.line(f"x = first + {pixel} * out_width")
        writer.line(f"x_mask = strip_mask & (row + {pixel} < out_height)")
        run_epilogue(writer, conv, f"total{pixel}")
    return assemble(writer, launch, [NAMES[conv.result]])


def _weight_gradient(conv: TritonConv, launch: Launch) -> Generated:
    """A thread block sums one column of taps for a tile x of channels, over a chunk r of strips."""
    writer = start_weight_gradient(conv, is_split=True)
    rows, columns = conv.kernel
    writer.line(f"j = tl.program_id(0) % {columns}")
    writer.line(f"x_lanes = {writer.lanes(launch.x_block)}[:, None]")
    writer.line(f"x = tl.program_id(0) // {columns} * {launch.x_block} + x_lanes")
    writer.split_index("x")
    writer.line(f"lanes = {writer.lanes(launch.r_block)}[None, :]")
    writer.line("start = tl.program_id(1) * r_chunk")
    _clear(writer, launch, rows)
    with writer.loop("r_start", "start", "tl.minimum(start + r_chunk, r_extent)", launch.r_block, 1):
        writer.line("r = r_start + lanes")
        writer.split_index("r")
        _locate_strips(writer, conv, "r", "x")
        for pixel in range(STRIP_ROWS):
            writer.line(f"exists{pixel} = row + {pixel} < out_height")
            address, mask = (
                f"grad + ((first + {pixel} * out_width) * depth + x)",
                f"x_mask & r_mask & exists{pixel}",
            )
            writer.line(f"grads{pixel} = tl.load({address}, {mask}, 0.0).to(tl.float32)")
        writer.line("column_mask = x_mask & r_mask & (left + j >= 0) & (left + j < width)")
        for row, uses in _uses_of_rows(conv).items():
            _load_pixels(writer, row, "j")
            for pixel, i in uses:
                added = f"tl.fma(pixels, grads{pixel}, total{i})"
                # Below the last row the gradient is loaded as zero, which would make a NaN of an infinity.
                writer.line(
                    f"total{i} = " + (f"tl.where(exists{pixel}, {added}, total{i})" if pixel else added)
                )
    _merge_chunks(writer, conv, launch)
    return assemble(writer, launch, [NAMES[conv.result]], partials=rows)


def _merge_chunks(writer: Writer, conv: TritonConv, launch: Launch) -> None:
    """Each chunk stores its totals. The last to finish adds them in a fixed order, into eager's layout."""
    rows, columns = conv.kernel
    size = rows * launch.x_block
    writer.line("chunks = tl.num_programs(1)")
    writer.line(
        f"slots = partials.to(tl.pointer_type(tl.float32)) + (tl.program_id(0) * chunks * {size} + x_lanes)"
    )
    for i in range(rows):
        slot = f"slots + (tl.program_id(1) * {size} + {i * launch.x_block})"
        writer.line(f"tl.store({slot}, tl.sum(total{i}, 1, keep_dims=True))")
    with writer.block("if rt.is_last(counters + tl.program_id(0), chunks):"):
        _clear(writer, launch, rows)
        with writer.loop("first_chunk", "0", "chunks", launch.r_block, 1):
            writer.line("chunk = first_chunk + lanes")
            for i in range(rows):
                slot = f"slots + (chunk * {size} + {i * launch.x_block})"
                writer.line(f'total{i} += tl.load({slot}, chunk < chunks, 0.0, cache_modifier=".cg")')
        for i in range(rows):
            value = casts.to_store(f"tl.sum(total{i}, 1, keep_dims=True)", conv.dtype)
            writer.line(f"tl.store(out + ((x * {rows} + {i}) * {columns} + j), {value}, x_mask)")
