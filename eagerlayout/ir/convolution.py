"""A generated convolution's structure, decoded from its key.

csrc/ops/conv/triton_conv.cpp writes the layer's shape, and triton_epilogue.cpp beside it appends the
epilogue. The key holds no size of the image or the batch.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch

from .program import (
    Address,
    Apply,
    Given,
    Group,
    Instruction,
    KeyReader,
    Kind,
    Load,
    Primitive,
    Program,
    Store,
    Stride,
)

# A dense convolution's narrowest tile, and the most input channels that it takes in an iteration.
TILE_CHANNELS = 32
ITERATION_CHANNELS = 64


class Operand(IntEnum):
    """What an epilogue's op reads besides the running value. Mirrors csrc/ops/conv/triton_epilogue.cpp."""

    IMAGE = 0
    CHANNEL = 1
    SINGLE = 2


# Pixels lie along x, and channels along r. An image is channels-last.
_ADDRESSES = {
    Operand.IMAGE: Address((Stride.VARIES,), (Stride.UNIT,), aligned=True),
    Operand.CHANNEL: Address((Stride.ZERO,), (Stride.UNIT,), aligned=True),
    Operand.SINGLE: Address((Stride.ZERO,), (Stride.ZERO,), aligned=True),
}


class Result(IntEnum):
    """Mirrors csrc/ops/conv/triton_conv.h. A transposed convolution swaps the first two."""

    OUTPUT = 0
    INPUT_GRADIENT = 1
    WEIGHT_GRADIENT = 2


@dataclass(frozen=True)
class TritonConv:
    result: Result
    dtype: torch.dtype
    groups: int
    has_bias: bool
    # Of the image that the kernel reads and of the one that it makes, so swapped for the input's gradient.
    in_channels: int
    out_channels: int
    kernel: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    # The pointwise ops after it. Instruction 0 is the convolution's result.
    epilogue: Program

    @property
    def depthwise(self) -> bool:
        """Any other convolution is called dense."""
        return 1 < self.groups == self.in_channels == self.out_channels

    @property
    def in_width(self) -> int:
        """The channels that a thread block may read: those of one group, unless it is depthwise."""
        return self.in_channels if self.depthwise else self.in_channels // self.groups

    @property
    def out_width(self) -> int:
        return self.out_channels if self.depthwise else self.out_channels // self.groups

    @property
    def reads_vectors(self) -> bool:
        """Whether the epilogue has an operand with a number for each channel."""
        loads = (each for each in self.epilogue.instructions if isinstance(each, Load))
        return any(load.address == _ADDRESSES[Operand.CHANNEL] for load in loads)


def decode(key: Sequence[int], primitives: Sequence[Primitive]) -> TritonConv:
    """The epilogue runs to the end of the key, so a key that is cut between two of its ops is still valid."""
    reader = KeyReader(key, primitives)
    kind, result = reader.member(Kind), reader.member(Result)
    dtype, groups, has_bias = reader.dtype(), reader.word(), reader.flag()
    in_channels, out_channels = reader.word(), reader.word()
    kernel, stride, padding = ((reader.word(), reader.word()) for _ in range(3))
    instructions: list[Instruction] = [Given(dtype)]
    while not reader.at_end:
        primitive, operand, running = reader.primitive(), reader.word(), len(instructions) - 1
        instructions += [
            Load(reader.dtype(), None, _ADDRESSES[reader.member(Operand)]) for _ in primitive.inputs[1:]
        ]
        inputs = list(range(running + 1, len(instructions)))
        inputs.insert(operand, running)
        instructions.append(Apply(primitive, tuple(inputs)))
    store = Store(dtype, len(instructions) - 1, _ADDRESSES[Operand.IMAGE])
    pixels, channels = Group(1, vector=False), Group(1, vector=True)
    epilogue = Program(kind, False, False, 0, pixels, channels, tuple(instructions), (store,))
    return TritonConv(
        result, dtype, groups, has_bias, in_channels, out_channels, kernel, stride, padding, epilogue
    )
