"""The ways in which eager lays out a result. Mirrors `VisibleRule` in csrc/ops/visible_strides.h."""

import enum


class Strides(enum.IntEnum):
    CONTIGUOUS = 0
    CHANNELS_LAST = 1
    # As `empty_like` of the operand.
    PRESERVED = 2
    # As TensorIterator, in which the earlier operand's strides take precedence.
    ITERATOR = 3
    # The memory format that every operand suggests, or else contiguous.
    SUGGESTED = 4
