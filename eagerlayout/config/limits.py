"""The bounds and thresholds that the C++ runtime works within. csrc/base/limits.h lists the same names."""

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

    # A pending value keeps its inputs alive. The runtime scans for values that retain too much, and computes
    # them, whenever the memory that only pending values hold has grown by `retained_bytes` (or by half of
    # what the program has freed since its recent peak, if that is more). Growth counts from the level at the
    # last scan; after `young_ops` ops below that level, from the minimum seen. A value up to `young_ops` ops
    # old may retain more, since it is about to fuse. Every `sweep_ops` ops, the values at least that old are
    # scanned too.
    retained_bytes: int = 64 << 20
    sweep_ops: int = 2048
    young_ops: int = 24
    # A sum over outer dimensions, such as a bias's gradient, stays pending in the hope of joining a kernel
    # that reads the same input. It is computed before the next op that runs at once, or after this many ops.
    waiting_ops: int = 48
    # In-place ops on plain tensors stay pending until other work runs, or until this many tensors have one.
    pending_writes: int = 8192
    # A smaller tensor in a `_foreach_*` op's list takes the host longer to fuse than the device to read
    # again. From `python -m bench.optimizers`.
    foreach_elements: int = 1 << 14

    # A cache that reaches its limit is emptied, except the weight cache, which stops taking entries.
    decisions_per_op: int = 1024
    kernel_slots: int = 16384
    # The entries in each cache that is keyed by exact sizes, such as those of fusion plans and convolutions.
    exact_shapes: int = 8192
    weight_cache_bytes: int = 1 << 30
    # Small buffers that each device keeps for the next kernel that needs one of their size.
    spare_bytes: int = 4 << 20

    # Queued commands keep the program's tensors alive. The program waits for the launch thread once those
    # that are new to it, and so probably temporaries, take this much.
    lent_bytes: int = 16 << 20

    # A half-precision matmul gets padded rows if they are unaligned and its three sizes are all this large.
    padded_matmul_extent: int = 512


LIMITS = Limits()
