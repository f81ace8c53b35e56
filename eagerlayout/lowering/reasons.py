"""Why an op ran as stock eager, in the words that `explain()` prints."""

import enum


class Reason(enum.Enum):
    # The op.
    NO_LOWERING = "the op has no fused form"
    CUSTOM_OP = "it is a custom op"
    SKIPPED = "the op is skipped"
    OWN_KERNEL = "the program has its own kernel for the op"
    REPLACED = "the program has its own kernel for an op that this one would be made of"
    FAULT = "its rule failed"

    # Where and how it runs.
    FUSION_OFF = "fusion is switched off"
    NO_KERNELS = "there are no fused kernels on this device"
    GPU_ONLY = "the op is fused only on a GPU"
    CPU_ROUNDING = "eager's CPU kernel rounds in a way of its own"
    INEXACT = "exact=True keeps its rounding"
    RECOMPUTED = "a checkpoint or custom function must keep its rounding"
    OUTSIDE = "it ran outside the block, or with dispatch modes off"
    BACKWARD_OUTSIDE = "the backward pass ran outside the block"
    OTHER_THREAD = "it ran on a thread that no block covers"

    # Its arguments.
    INVALID = "stock eager rejects these arguments"
    DTYPE = "no fused kernel takes these dtypes"
    OPTION = "no fused kernel takes these options"
    HOST_SCALAR = "an operand is a scalar on the CPU"
    DEVICES = "its tensors are on different devices"
    RANK = "no fused kernel takes this number of dimensions"
    SHAPES = "its arguments' shapes do not match"
    STRIDES = "an argument is not contiguous"
    FORMAT = "its input is not clearly either contiguous or channels-last"
    NOT_ROW_MAJOR = "its input is channels-last, or otherwise not contiguous"
    MIXED_STRIDES = "its operands differ in dtype, and one is not dense"
    WIDE_ELEMENT = "a one-element operand has another dtype than the half-precision result"
    NUMBER_RANGE = "a number does not fit the dtype"
    NUMBER = "eager treats the value of one of its numbers specially"
    DIVISOR = "an integer divisor is a tensor, which may hold a zero"
    TOO_FEW = "it has too few elements for a variance"
    TOO_LARGE = "it has too many elements for a fused kernel's indices"
    CROPS = "it both pads and crops, or crops to strides that are not row-major"
    INTEGER_FILL = "it pads integers with a value other than zero"
    UNEVEN_STEP = "its step or stride does not divide the dimension evenly"
    WINDOW = "its window is too large for a fused kernel"
    WINDOW_OVERHANGS = "its window is larger than its input"
    OVERLAPPING_WINDOWS = "its windows overlap, leave gaps or are padded"
    SCATTERED_INDICES = "its indexed dimensions are not adjacent"
    DETERMINISTIC = "torch is asked to be deterministic"
    UNKNOWN_RANDOM = "this version of torch may draw its mask in another way"
    UNALIGNED = "its input's size or address is not a multiple of 16 bytes"
    EVAL_BACKWARD = "it is the backward pass of a norm in eval mode"

    # What it writes.
    OVERLAP = "it writes memory that it also reads"
    IN_PLACE = "it writes in place, with no pending input to fuse"
    STRIDED_WRITE = "it writes into a tensor that is not dense"
    RESIZES = "it must resize its out= tensor"

    # Fusing it would not pay.
    NO_GAIN = "there is nothing to fuse it with"
    NOT_HIDDEN = "it is fused only to keep a hidden layout, and its input has none"
    STORED_INDICES = "its forward pass was not fused, or its indices have been read"
    TOO_SMALL = "its input is too small to repay fusing"
    LARGE_FACTORY = "a new tensor that is large or empty is made at once"


class Declined(Exception):
    """Raised by a lowering, before it has had any effect, to leave a call to stock eager."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason.value)
        self.reason = reason
