"""Why an op ran as stock eager."""

import enum


class Reason(enum.Enum):
    DTYPE = "no kernel for these dtypes"
    OPTION = "no kernel for these options"
    SHAPES = "the shapes, strides or scalar values are not covered"
    DEVICE = "the op is not fused on this device"
    HOST_SCALAR = "an operand is on the CPU"
    INVALID = "stock eager rejects these arguments"
    INEXACT = "the result would not be bit-identical"
    REPLACED = "the program has its own kernel for an op that this one would be made of"
    FAULT = "its rule failed"
    NO_GAIN = "there is nothing to fuse it with"


class Declined(Exception):
    """Raised by a lowering, before it has had any effect, to leave a call to stock eager."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason.value)
        self.reason = reason
