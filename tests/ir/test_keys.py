"""Python decodes the kernel keys that C++ writes, and rejects a key that is not well formed."""

import pytest
import torch

from eagerlayout.ir import convolution, program
from eagerlayout.ir.convolution import Operand, Result
from eagerlayout.ir.program import Kind, Opcode, Primitive
from eagerlayout.ir.scalar import FIRST, SECOND

FLOAT32 = 6
ADD = Primitive("add", FIRST + SECOND, (torch.float32, torch.float32), (), torch.float32)
SUM = Primitive("sum", None, (torch.float32,), (), torch.float32)
PRIMITIVES = [ADD, SUM]
BROADCAST = program.Address((program.Stride.ZERO,), (program.Stride.ZERO,), aligned=False)

# For each opcode, the words after it and what they decode to.
INSTRUCTIONS = {
    Opcode.LOAD: ([FLOAT32, -1, 0], program.Load(torch.float32, None, BROADCAST)),
    Opcode.IOTA: ([1, 0], program.Iota(True, BROADCAST)),
    Opcode.CONSTANT: ([FLOAT32], program.Constant(torch.float32)),
    Opcode.APPLY: ([0, 2, 0], program.Apply(ADD, (2, 0))),
    Opcode.REDUCE: ([1, -1, 3], program.Reduce(SUM, 3)),
    Opcode.WITHIN: ([-1, 0, 1], program.Within(None, False, 1)),
    Opcode.SELECT: ([5, 2, 3], program.Select(5, 2, 3)),
    Opcode.SUM_OF_ROWS: ([1, 6], program.SumOfRows(SUM, 6)),
}
HEADER = [Kind.ROWS, 0, 0, 8, 1, 0, 1, 0, len(Opcode), 1]
KEY = [*HEADER, *(word for opcode in Opcode for word in (opcode, *INSTRUCTIONS[opcode][0])), FLOAT32, 7, 0]

CONVOLUTION = [Kind.CONVOLUTION, Result.OUTPUT, FLOAT32, 0, 1, 8, 16, 3, 5, 1, 2, 0, 4]
WITH_EPILOGUE = [*CONVOLUTION, 0, 1, FLOAT32, Operand.CHANNEL]


def test_every_opcode_decodes_to_its_instruction():
    decoded = program.decode(KEY, PRIMITIVES)
    assert decoded.instructions == tuple(INSTRUCTIONS[opcode][1] for opcode in Opcode)
    assert decoded.stores == (program.Store(torch.float32, 7, BROADCAST),)


def test_convolution_decodes_with_its_epilogue():
    conv = convolution.decode(WITH_EPILOGUE, PRIMITIVES)
    assert (conv.in_channels, conv.out_channels) == (8, 16)
    assert (conv.kernel, conv.stride, conv.padding) == ((3, 5), (1, 2), (0, 4))
    assert conv.reads_vectors and conv.epilogue.instructions[-1] == program.Apply(ADD, (1, 0))


@pytest.mark.parametrize("word", [-1, 99])
@pytest.mark.parametrize(
    ("decode", "key", "position", "what"),
    [
        (program.decode, KEY, 0, "Kind"),
        (program.decode, KEY, len(HEADER), "Opcode"),
        (program.decode, KEY, len(HEADER) + 1, "dtype"),
        (program.decode, KEY, len(KEY) - 5, "primitive"),
        (convolution.decode, WITH_EPILOGUE, 1, "Result"),
        (convolution.decode, WITH_EPILOGUE, len(CONVOLUTION), "primitive"),
        (convolution.decode, WITH_EPILOGUE, len(WITH_EPILOGUE) - 1, "Operand"),
    ],
)
def test_unknown_word_raises(decode, key, position, what, word):
    with pytest.raises(ValueError, match=f"unknown {what}, {word}, at position {position}:"):
        decode([*key[:position], word, *key[position + 1 :]], PRIMITIVES)


@pytest.mark.parametrize(("decode", "key"), [(program.decode, KEY), (convolution.decode, WITH_EPILOGUE)])
def test_truncated_key_raises(decode, key):
    for length in range(len(key)):
        if key[:length] != CONVOLUTION:
            with pytest.raises(ValueError, match=f"ends early, after {length} words"):
                decode(key[:length], PRIMITIVES)


def test_leftover_word_raises():
    with pytest.raises(ValueError, match=f"left over, from position {len(KEY)}:"):
        program.decode([*KEY, 0], PRIMITIVES)
    # Here it reads as the start of another op.
    with pytest.raises(ValueError, match="ends early"):
        convolution.decode([*WITH_EPILOGUE, 0], PRIMITIVES)
