"""The kernel IR, `Program`, decoded from the key that csrc/fusion/loop_nest.cpp writes.

A kernel covers two groups of loops, x and r, each with one flat index; r is what a reduction runs over. The
key holds no size. It lists instructions, each after its inputs, and then stores. The kernel's parameters are
the two extents, the size of each loop but the outermost in x and then in r, and then whatever each
instruction and store needs, in order. tests/test_mirrors.py compares the enums here with those in C++.
"""

from __future__ import annotations

import enum
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from ..config.targets import GPU
from .scalar import TRANSCENDENTAL, Expression, functions_in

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

VECTOR = GPU.vector
VECTOR_BYTES = GPU.vector_bytes

_Member = TypeVar("_Member", bound=enum.IntEnum)


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype that arithmetic on `dtype` is done in."""
    return torch.float32 if dtype in HALVES else dtype


def parameter_dtype(dtype: torch.dtype) -> torch.dtype:
    """How a scalar that stands for a `dtype` is passed."""
    return widened(dtype) if dtype.is_floating_point else torch.int64


@dataclass(frozen=True)
class Primitive:
    """One ATen op with its dtypes and options fixed."""

    # For a reduction, its kind.
    name: str
    # None for a reduction.
    expression: Expression | None
    # What each input, and each scalar, is converted to first.
    inputs: tuple[torch.dtype, ...]
    scalars: tuple[torch.dtype, ...]
    dtype: torch.dtype

    @property
    def is_transcendental(self) -> bool:
        return self.expression is not None and bool(functions_in(self.expression) & TRANSCENDENTAL)

    @property
    def computes_in(self) -> torch.dtype:
        numbers = (dtype for dtype in (*self.inputs, *self.scalars) if dtype != torch.bool)
        return widened(next(numbers, torch.bool))


class Kind(enum.IntEnum):
    # Pointwise, over x alone.
    FLAT = 0
    # Pointwise, with operands that run along x and others that run along r.
    TILED = 1
    # A reduction along memory.
    ROWS = 2
    # A reduction across memory. On the CPU, also any kernel whose innermost loops are too short for a vector:
    # they form r.
    COLUMNS = 3
    # Pointwise, on the tiles of a generated convolution. Its key is for `convolution.decode`.
    CONVOLUTION = 4
    # One launch that does the work of many launches of the kernel whose key follows.
    BATCH = 5


class Opcode(enum.IntEnum):
    """The first word of an instruction. Mirrors `Instruction::Op` in csrc/fusion/kernel_graph.h."""

    LOAD = 0
    IOTA = 1
    CONSTANT = 2
    APPLY = 3
    REDUCE = 4
    WITHIN = 5
    SELECT = 6
    SUM_OF_ROWS = 7


class Stride(enum.IntEnum):
    ZERO = 0
    UNIT = 1
    # Passed as a parameter.
    VARIES = 2


class Pairing(enum.IntEnum):
    """How an address departs from its strides, in a kernel over pairs of elements (csrc/fusion/pairs.h)."""

    NONE = 0
    # The offset that the strides give, modulo two or halved.
    REMAINDER = 1
    QUOTIENT = 2
    # One of each two loaded elements stands for both.
    FIRST = 3
    SECOND = 4


@dataclass(frozen=True)
class Address:
    # For each group, a stride for each loop from the innermost, or just one for the flat index.
    x: tuple[Stride, ...]
    r: tuple[Stride, ...]
    # Whether the base and every stride that varies allow the widest loads.
    aligned: bool
    # For a gather or a scatter: the instructions whose values, each times a stride, are added to the address.
    indices: tuple[int, ...] = ()
    pairing: Pairing = Pairing.NONE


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
    """A tile that the kernel computes outside the IR: a convolution's result, as its epilogue sees it."""

    dtype: torch.dtype


@dataclass(frozen=True)
class Apply:
    primitive: Primitive
    inputs: tuple[int, ...]


@dataclass(frozen=True)
class Reduce:
    primitive: Primitive
    input: int
    # A `Within`, if the loops run past the end of the input.
    guard: int | None = None


@dataclass(frozen=True)
class SumOfRows:
    """A float32 sum across rows (along x) in a persistent reduction. Its users do not vary along x."""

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
    """An atomic addition if its address has an index."""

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
    # Whether each reduction is split among several thread blocks.
    split: bool
    # Whether indices need 64 bits.
    wide: bool
    # ROWS: for a persistent reduction, a power of two that holds a whole row; otherwise 0. COLUMNS: a tile
    # width that suits the innermost loop, or 0 for many short columns. TILED: one that suits r.
    width: int
    x: Group
    r: Group
    instructions: tuple[Instruction, ...]
    stores: tuple[Store, ...]

    @property
    def ops(self) -> list[str]:
        computed = (each for each in self.instructions if isinstance(each, Apply | Reduce | SumOfRows))
        return [each.primitive.name for each in computed]

    @property
    def after_rows(self) -> list[bool]:
        """By instruction: whether it is, or reads, a sum of rows."""
        found: list[bool] = []
        for each in self.instructions:
            found.append(isinstance(each, SumOfRows) or any(found[input] for input in inputs_of(each)))
        return found

    @property
    def row_sums(self) -> dict[int, SumOfRows]:
        return {number: each for number, each in enumerate(self.instructions) if isinstance(each, SumOfRows)}


def inputs_of(instruction: Instruction) -> tuple[int, ...]:
    match instruction:
        case Apply(inputs=inputs):
            return inputs
        case SumOfRows(input=input):
            return (input,)
        case Select(condition, chosen, otherwise):
            return (condition, chosen, otherwise)
        case Within(guard=guard, index=index) | Reduce(guard=guard, input=index):
            return (index,) if guard is None else (index, guard)
        case Load(guard=guard, address=address):
            return address.indices if guard is None else (guard, *address.indices)
    return ()


class KeyReader:
    """Reads a key's words in order. Raises ValueError for any that C++ should not have written."""

    def __init__(self, key: Sequence[int], primitives: Sequence[Primitive]) -> None:
        self._key = key
        self._primitives = primitives
        self._position = 0

    @property
    def at_end(self) -> bool:
        return self._position == len(self._key)

    def word(self) -> int:
        if self.at_end:
            raise self._error(f"ends early, after {self._position} words")
        self._position += 1
        return self._key[self._position - 1]

    def flag(self) -> bool:
        return bool(self.word())

    def member(self, members: type[_Member]) -> _Member:
        return members(self._one_of({each.value for each in members}, members.__name__))

    def dtype(self) -> torch.dtype:
        return DTYPES[self._one_of(DTYPES, "dtype")]

    def primitive(self) -> Primitive:
        return self._primitives[self._one_of(range(len(self._primitives)), "primitive")]

    def finish(self) -> None:
        if not self.at_end:
            raise self._error(f"has words left over, from position {self._position}")

    def _one_of(self, known: Container[int], what: str) -> int:
        word = self.word()
        if word not in known:
            raise self._error(f"has an unknown {what}, {word}, at position {self._position - 1}")
        return word

    def _error(self, problem: str) -> ValueError:
        return ValueError(f"a kernel's key {problem}: {list(self._key)}")


def decode(key: Sequence[int], primitives: Sequence[Primitive]) -> Program:
    reader = KeyReader(key, primitives)
    kind, split, wide, width = reader.member(Kind), reader.flag(), reader.flag(), reader.word()
    x, r = (Group(reader.word(), reader.flag()) for _ in range(2))
    instruction_count, store_count = reader.word(), reader.word()
    instructions = tuple(_read_instruction(reader, x, r) for _ in range(instruction_count))
    stores = tuple(
        Store(reader.dtype(), reader.word(), _read_address(reader, x, r)) for _ in range(store_count)
    )
    reader.finish()
    return Program(kind, split, wide, width, x, r, instructions, stores)


def _read_address(reader: KeyReader, x: Group, r: Group) -> Address:
    code = reader.word()
    aligned, indices, pairing, code = bool(code & 1), code >> 1 & 15, Pairing(code >> 5 & 7), code >> 8
    strides = []
    for group in (x, r):
        count, code = min(group.loops, 1) if code & 1 else group.loops, code >> 1
        strides.append(tuple(Stride(code >> 2 * loop & 3) for loop in range(count)))
        code >>= 2 * count
    return Address(strides[0], strides[1], aligned, tuple(reader.word() for _ in range(indices)), pairing)


def _read_instruction(reader: KeyReader, x: Group, r: Group) -> Instruction:
    def guard() -> int | None:
        index = reader.word()
        return None if index < 0 else index

    # With no default case, mypy reports an opcode that is not handled.
    match reader.member(Opcode):
        case Opcode.LOAD:
            return Load(reader.dtype(), guard(), _read_address(reader, x, r))
        case Opcode.IOTA:
            return Iota(reader.flag(), _read_address(reader, x, r))
        case Opcode.CONSTANT:
            return Constant(reader.dtype())
        case Opcode.APPLY:
            primitive = reader.primitive()
            return Apply(primitive, tuple(reader.word() for _ in primitive.inputs))
        case Opcode.REDUCE:
            primitive, limit = reader.primitive(), guard()
            return Reduce(primitive, reader.word(), limit)
        case Opcode.WITHIN:
            return Within(guard(), reader.flag(), reader.word())
        case Opcode.SELECT:
            return Select(reader.word(), reader.word(), reader.word())
        case Opcode.SUM_OF_ROWS:
            return SumOfRows(reader.primitive(), reader.word())
