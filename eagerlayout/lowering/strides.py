"""The ways in which eager lays out a result. csrc/strides.cpp does the arithmetic."""

import enum


class Strides(enum.IntEnum):
    CONTIGUOUS = 0
    CHANNELS_LAST = 1
    # As `empty_like` of the operand.
    PRESERVED = 2
    # As TensorIterator, for which the earlier operand has the first word.
    ITERATOR = 3
    # The memory format that every operand suggests, or else contiguous.
    SUGGESTED = 4
