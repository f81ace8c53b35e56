"""The bounds and thresholds that the C++ runtime works within."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    # A pending value this many ops deep is computed before anything is built on it.
    chain_depth: int = 48
    # A kernel with more instructions, or more loads or stores, is cut in two.
    kernel_instructions: int = 256
    kernel_operands: int = 24
    # A pending value that is cut into more slices than this is computed once, rather than slice by slice.
    fused_slices: int = 4

    # Pending values are checked for keeping larger inputs alive whenever such memory may have grown by
    # `retained_bytes` (or by half of what the program has freed since its recent peak, if that is more).
    # Growth counts from the last check or, once `young_ops` ops have stayed below that, from their minimum.
    # Values that young are left to fuse. Every `sweep_ops` ops, the values that old are checked too.
    retained_bytes: int = 64 << 20
    sweep_ops: int = 2048
    young_ops: int = 24
    # A sum over outer dimensions waits for a kernel to join until the next op that runs, or for this many.
    waiting_ops: int = 48

    # A cache that reaches its limit is emptied, except that of constants, which takes no more.
    decisions_per_op: int = 1024
    kernel_slots: int = 16384
    # Launches, and convolutions, that are remembered with their exact sizes.
    exact_shapes: int = 8192
    weight_cache_bytes: int = 1 << 30
    # Small buffers that each device keeps for the next kernel that needs one of their size.
    spare_bytes: int = 4 << 20

    # A reduction with few results and this many elements for each is shared among programs. Rows lie along
    # memory, and columns across it. From `python -m bench.kernels`.
    split_rows_below: int = 256
    split_row_length: int = 16384
    split_columns_below: int = 32768
    split_column_length: int = 256
    # A row up to this long is held in registers, and so read once.
    persistent_row_length: int = 8192
    # A kernel that holds rows also adds them up, if its running totals have at most this many elements.
    summed_row_elements: int = 8192
    # Operands in different layouts are read in tiles if both their innermost axes are this long.
    tile_extent: int = 16
    # A half-precision matmul gets padded rows if they are unaligned and its three sizes are all this large.
    padded_matmul_extent: int = 512


LIMITS = Limits()
