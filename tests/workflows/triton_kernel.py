"""A user's kernel, left undecorated because `triton.jit` chooses at once whether to interpret it."""

import triton.language as tl


def add_positions(source, target, count: tl.constexpr):
    positions = tl.arange(0, count)
    tl.store(target + positions, tl.load(target + positions) + tl.load(source + positions) * positions)
