"""What computes fused kernels, and the planner's table for each kind of processor.

csrc/base/target.h mirrors both.
"""

import enum
from dataclasses import dataclass


class Backend(enum.IntEnum):
    # Nothing is fused: ATen computes a pending graph node by node.
    NONE = 0
    # Kernels are planned, but ATen computes each plan. This lets tests reach the planner anywhere.
    ATEN = 1
    # On the CPU, its interpreter stands in for a GPU.
    TRITON = 2
    CPP = 3


@dataclass(frozen=True)
class Tiling:
    # An op on plain tensors that are all smaller than this runs as stock eager.
    deferred_elements: int
    # A reduction with fewer results than `*_below`, and at least `*_length` elements for each, is split among
    # thread blocks, or threads. Rows lie along memory, and columns across it.
    split_rows_below: int
    split_row_length: int
    split_columns_below: int
    split_column_length: int
    # A kernel that reduces rows may also sum across them, if the running totals have at most this many
    # elements.
    summed_row_elements: int
    # Operands in different layouts are read in tiles if both their innermost axes are this long.
    tile_extent: int
    # Vectors do not lie along a loop that is shorter than this, if there is a longer one.
    shortest_loop: int
    # Tiles also serve this many elements, in rows of this length or more that are not whole vectors.
    odd_row_elements: int
    odd_row_length: int
    # Whether a reduction may run over an axis that is longer than its input.
    pads_reductions: int

    # The rest say what a kernel is specialised for. First, whether sizes and strides are multiples of this,
    # and addresses of this many bytes.
    vector: int
    vector_bytes: int
    # The largest index for 32-bit arithmetic.
    narrow_index: int
    # A row up to this long gets a persistent reduction: it stays in registers, and so is read once.
    persistent_row_length: int
    # The widest tile of a pointwise kernel.
    widest_pointwise_tile: int
    # The widest tile of a column reduction. One with `many_columns` of at most `short_column` has no tiles.
    widest_tile: int
    many_columns: int
    short_column: int


# From `python -m bench.kernels`.
GPU = Tiling(
    deferred_elements=0,
    split_rows_below=256,
    split_row_length=16384,
    split_columns_below=32768,
    split_column_length=256,
    summed_row_elements=8192,
    tile_extent=8,
    shortest_loop=0,
    odd_row_elements=1 << 20,
    odd_row_length=24,
    pads_reductions=True,
    vector=8,
    vector_bytes=16,
    # This leaves room for the masked lanes of the last tile.
    narrow_index=(1 << 31) - (1 << 24),
    persistent_row_length=8192,
    widest_pointwise_tile=1024,
    widest_tile=128,
    # One thread for each column then fills the GPU, whereas a 2-D tile would leave lanes idle.
    many_columns=1 << 17,
    short_column=64,
)

# These are estimates that no sweep has tuned; `python -m bench.paired --suite cpu` would show a better one.
# A C++ kernel serves every size and alignment.
CPU = Tiling(
    deferred_elements=1 << 14,
    split_rows_below=32,
    split_row_length=1 << 16,
    split_columns_below=1 << 20,
    split_column_length=128,
    summed_row_elements=1 << 14,
    tile_extent=8,
    shortest_loop=8,
    odd_row_elements=0,
    odd_row_length=0,
    pads_reductions=False,
    vector=1,
    vector_bytes=1,
    narrow_index=0,
    persistent_row_length=0,
    widest_pointwise_tile=1,
    widest_tile=1,
    many_columns=0,
    short_column=0,
)
