"""A kernel's structure, read from the key that csrc/schedule.cpp makes.

A kernel covers two groups of loops, x and r, each with one flat index; r is what a reduction runs over. The
key holds no size. It lists instructions, each after its inputs, and then stores. The kernel's parameters are
the two extents, the size of each loop but the outermost in x and then in r, and then whatever each
instruction and store needs, in order.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

# By c10::ScalarType.
DTYPES = {
    0: torch.uint8,
    1: torch.int8,
    2: torch.int16,
    3: torch.int32,
    4: torch.int64,
    5: torch.float16,
    6: torch.float32,
    7: torch.float64,
    11: torch.bool,
    15: torch.bfloat16,
}
HALVES = (torch.float16, torch.bfloat16)
_ROUNDINGS = {torch.float16: "rt.round_fp16", torch.bfloat16: "rt.round_bf16"}

VECTOR = 8
VECTOR_BYTES = 16


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype that arithmetic on `dtype` is done in."""
    return torch.float32 if dtype in HALVES else dtype


def rounded(expression: str, dtype: torch.dtype) -> str:
    """Rounds the result of arithmetic done in `widened(dtype)`."""
    return f"{_ROUNDINGS[dtype]}({expression})" if dtype in HALVES else expression


def parameter_dtype(dtype: torch.dtype) -> torch.dtype:
    """How a scalar that stands for a `dtype` is passed."""
    return widened(dtype) if dtype.is_floating_point else torch.int64


@dataclass(frozen=True)
class Primitive:
    """One ATen op with its dtypes and options fixed."""

    name: str
    # Triton, with {0}, {1}, ... for the inputs and then the scalars; for a reduction, its kind.
    expression: str
    # What each input, and each scalar, is converted to first.
    inputs: tuple[torch.dtype, ...]
    scalars: tuple[torch.dtype, ...]
    dtype: torch.dtype


# Expressions that code generation looks for. Only the lowerings of softmax and cross entropy use them.
FAST_EXP = "tl.exp({0})"
PICK = "tl.where({0}, {1}, 0)"


class Kind(enum.IntEnum):
    # Pointwise, over x alone.
    FLAT = 0
    # Pointwise, with operands that run along x and others that run along r.
    TILED = 1
    # A reduction along memory.
    ROWS = 2
    # A reduction across memory.
    COLUMNS = 3
    # Pointwise, on the tiles of a generated convolution. Its key is for `convolution.decode`.
    CONVOLUTION = 4
    # Many launches of the kernel whose key follows.
    BATCH = 5


class Stride(enum.IntEnum):
    ZERO = 0
    UNIT = 1
    # Passed as a parameter.
    VARIES = 2


@dataclass(frozen=True)
class Address:
    # For each group, a stride for each loop from the innermost, or just one for the flat index.
    x: tuple[Stride, ...]
    r: tuple[Stride, ...]
    # Whether the base and every stride that varies allow the widest loads.
    aligned: bool


@dataclass(frozen=True)
class Load:
    dtype: torch.dtype
    guard: int | None
    address: Address


@dataclass(frozen=True)
class Iota:
    """An address without a base: an int64 value if `is_value`, or else an input for `Within`."""

    is_value: bool
    address: Address


@dataclass(frozen=True)
class Constant:
    dtype: torch.dtype


@dataclass(frozen=True)
class Given:
    """A tile that the kernel has computed by other means."""

    dtype: torch.dtype


@dataclass(frozen=True)
class Apply:
    primitive: Primitive
    inputs: tuple[int, ...]


@dataclass(frozen=True)
class Reduce:
    primitive: Primitive
    input: int


@dataclass(frozen=True)
class SumOfRows:
    """A float32 sum along x, in a kernel that holds each row. What reads it does not vary along x."""

    primitive: Primitive
    input: int


@dataclass(frozen=True)
class Within:
    """Whether `guard` holds and an index lies between two bounds."""

    guard: int | None
    aligned: bool
    index: int


@dataclass(frozen=True)
class Select:
    condition: int
    chosen: int
    otherwise: int


Instruction = Load | Iota | Constant | Given | Apply | Reduce | Within | Select | SumOfRows


@dataclass(frozen=True)
class Store:
    dtype: torch.dtype
    value: int
    address: Address


@dataclass(frozen=True)
class Group:
    loops: int
    # Whether the innermost loop's size is a multiple of the vector width.
    vector: bool


@dataclass(frozen=True)
class Program:
    kind: Kind
    # Whether several programs share each reduction.
    split: bool
    # Whether indices need 64 bits.
    wide: bool
    # ROWS: a power of two that holds a whole row, or 0. COLUMNS: a tile width that suits the innermost loop,
    # or 0 for many short columns.
    width: int
    x: Group
    r: Group
    instructions: tuple[Instruction, ...]
    stores: tuple[Store, ...]

    @property
    def row_sums(self) -> dict[int, SumOfRows]:
        return {number: each for number, each in enumerate(self.instructions) if isinstance(each, SumOfRows)}


def inputs_of(instruction: Instruction) -> tuple[int, ...]:
    match instruction:
        case Apply(inputs=inputs):
            return inputs
        case Reduce(input=input) | SumOfRows(input=input):
            return (input,)
        case Select(condition, chosen, otherwise):
            return (condition, chosen, otherwise)
        case Within(guard=guard, index=index):
            return (index,) if guard is None else (index, guard)
        case Load(guard=int(guard)):
            return (guard,)
    return ()


def decode(key: Sequence[int], primitives: Sequence[Primitive]) -> Program:
    words = iter(key)
    kind, split, wide, width = (next(words) for _ in range(4))
    x, r = (Group(next(words), bool(next(words))) for _ in range(2))
    instruction_count, store_count = next(words), next(words)
    instructions = tuple(_read_instruction(words, x, r, primitives) for _ in range(instruction_count))
    stores = tuple(
        Store(DTYPES[next(words)], next(words), _read_address(next(words), x, r)) for _ in range(store_count)
    )
    return Program(Kind(kind), bool(split), bool(wide), width, x, r, instructions, stores)


def _read_address(code: int, x: Group, r: Group) -> Address:
    aligned, code = bool(code & 1), code >> 1
    strides = []
    for group in (x, r):
        count, code = min(group.loops, 1) if code & 1 else group.loops, code >> 1
        strides.append(tuple(Stride(code >> 2 * loop & 3) for loop in range(count)))
        code >>= 2 * count
    return Address(strides[0], strides[1], aligned)


def _read_instruction(
    words: Iterator[int], x: Group, r: Group, primitives: Sequence[Primitive]
) -> Instruction:
    def guard() -> int | None:
        index = next(words)
        return None if index < 0 else index

    match next(words):
        case 0:
            return Load(DTYPES[next(words)], guard(), _read_address(next(words), x, r))
        case 1:
            return Iota(bool(next(words)), _read_address(next(words), x, r))
        case 2:
            return Constant(DTYPES[next(words)])
        case 3:
            primitive = primitives[next(words)]
            return Apply(primitive, tuple(next(words) for _ in primitive.inputs))
        case 4:
            return Reduce(primitives[next(words)], next(words))
        case 5:
            return Within(guard(), bool(next(words)), next(words))
        case 6:
            return Select(next(words), next(words), next(words))
    return SumOfRows(primitives[next(words)], next(words))
