"""Runs a lowering on symbols, and records the steps that csrc/ops/lowering_vm.cpp repeats at each call.

A lowering decomposes an op into primitives. Number steps and guards come first, so a lowering whose guard
fails has had no effect. A lowering that branches on a `Number` is traced once for each path through it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..config.settings import Settings
from ..config.targets import Backend
from ..ir.program import DTYPES, Primitive
from . import table
from .primitives import Primitives, Replay
from .reasons import Declined, Reason
from .strides import Strides
from .symbols import Number, NumberType, Scalar, Tensor, Value

# kMaxRank in csrc/ir/node.h.
MAX_RANK = 8

_NUMBER_TYPES: dict[str, NumberType] = {"bool": bool, "int": int, "float": float}
_MEMORY_FORMATS = (
    torch.contiguous_format,
    torch.preserve_format,
    torch.channels_last,
    torch.channels_last_3d,
)


@dataclass(frozen=True)
class Target:
    """Where, and under which switches, a lowering will run."""

    device: torch.device
    backend: Backend
    settings: Settings
    primitives: Primitives
    # Whether `settings.exact` is set for a checkpoint's sake, and not by the user.
    is_recomputed: bool = False

    @property
    def compiles(self) -> bool:
        """Whether pending graphs become kernels there. If not, breaking an op up would only slow it down."""
        return self.backend != Backend.NONE

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def in_cpp(self) -> bool:
        return self.backend == Backend.CPP

    @property
    def why_no_kernels(self) -> Reason:
        return Reason.NO_KERNELS if self.settings.fusion else Reason.FUSION_OFF

    @property
    def why_exact(self) -> Reason:
        return Reason.RECOMPUTED if self.is_recomputed else Reason.INEXACT


@dataclass
class Step:
    op: str
    target: int
    operands: Sequence[int]
    payload: object = None
    # The nodes that the step reads or makes, and those of them that no later step needs.
    reads: Sequence[Value] = ()
    last_uses: list[int] = field(default_factory=list)


class Trace:
    def __init__(self, op: table.Op, target: Target, choices: Sequence[bool] = ()) -> None:
        self.op = op
        self.target = target
        # The outcome of each branch so far. Past the given ones, a branch is taken.
        self.choices = list(choices)
        self._branches = 0
        self._known: dict[int, bool] = {}
        self._guards: list[Step] = []
        self._body: list[Step] = []
        self._numbers: dict[object, Number] = {}
        self._values: dict[int, Value] = {}
        self._tensors = 0

    def bind(self, descriptions: Sequence[object]) -> dict[str, Any]:
        """Symbols for the arguments that csrc/ops/lowering_cache.cpp describes, by name."""

        def symbol(description: Any, step: str, position: tuple[int, ...]) -> Any:
            if isinstance(description, list):
                return [symbol(item, "Item", (*position, i)) for i, item in enumerate(description)]
            if not isinstance(description, tuple):
                return description
            if description[0] == "number":
                return self.compute(step, position, _NUMBER_TYPES[description[1]])
            self._tensors += 1
            return Tensor(self, self._tensors - 1, *description[1:])

        arguments = {}
        for index, (argument, description) in enumerate(
            zip(self.op._schema.arguments, descriptions, strict=True)
        ):
            value, kind = symbol(description, "Argument", (index,)), str(argument.real_type)
            if value is not None and "ScalarType" in kind:
                self.insist(value in DTYPES, Reason.DTYPE)
                value = DTYPES[value]
            elif value is not None and "MemoryFormat" in kind:
                value = _MEMORY_FORMATS[value]
            arguments[argument.name] = value
        return arguments

    def steps(self) -> list[Step]:
        dropped: set[int] = set()
        for step in reversed(self._body):
            step.last_uses = sorted({value.register for value in step.reads} - dropped)
            dropped.update(step.last_uses)
        return self._guards + self._body

    def refusal(self, reason: Reason) -> list[Step]:
        """For a path that declines: the guards that lead to it, and one that always fails."""
        self.require(self.number(False), reason=reason)
        return self._guards

    # Numbers and guards.

    def compute(self, step: str, operands: Sequence[int], type: NumberType, payload: object = None) -> Number:
        key = (step, tuple(operands), repr(payload))
        if key not in self._numbers:
            self._numbers[key] = Number(self, len(self._numbers), type)
            self._guards.append(Step(step, self._numbers[key].register, operands, payload))
        return self._numbers[key]

    def number(self, scalar: Scalar) -> Number:
        return scalar if isinstance(scalar, Number) else self.compute("Literal", (), type(scalar), scalar)

    def needs_grad(self) -> Number:
        return self.compute("NeedsGrad", (), bool)

    def is_deterministic(self) -> Number:
        return self.compute("IsDeterministic", (), bool)

    def is_captured(self) -> Number:
        return self.compute("IsCaptured", (), bool)

    def host_value(self, tensor: Tensor) -> Number:
        kind = bool if tensor.dtype == torch.bool else float if tensor.dtype.is_floating_point else int
        register = self.compute("HostValue", (tensor.index,), kind).register
        return Number(self, register, kind, None if tensor.wrapped else tensor.dtype)

    def insist(self, condition: bool, reason: Reason) -> None:
        """Declines unless something holds that is known from the structure alone."""
        if not condition:
            raise Declined(reason)

    def require(self, *conditions: Number, reason: Reason) -> None:
        """Leaves to stock eager the calls for which a condition fails."""
        self._guard(conditions, reason)

    def _guard(self, conditions: Iterable[Number], reason: Reason | None) -> None:
        for condition in conditions:
            if not self._known.get(condition.register):
                self._known[condition.register] = True
                self._guards.append(Step("Require", 0, (condition.register,), reason))

    def require_any(self, conditions: Iterable[Number], reason: Reason) -> None:
        first, *rest = conditions
        for condition in rest:
            first |= condition
        self.require(first, reason=reason)

    def require_sizes(self, tensor: Tensor, sizes: Sequence[Scalar]) -> None:
        self.insist(tensor.rank == len(sizes), Reason.SHAPES)
        self.insist(not tensor.on_host, Reason.HOST_SCALAR)
        pairs = zip(tensor.sizes, sizes, strict=True)
        self.require(*(own == size for own, size in pairs if own is not size), reason=Reason.SHAPES)

    def branch(self, condition: Number) -> bool:
        if condition.register not in self._known:
            if self._branches == len(self.choices):
                self.choices.append(True)
            taken = self.choices[self._branches]
            self._branches += 1
            self._guard([condition if taken else ~condition], None)
            self._known[condition.register] = taken
        return self._known[condition.register]

    def require_kernels(self, *, exact: bool = False) -> None:
        """For a lowering that pays only when it is fused. `exact` says that it is bit-identical to eager."""
        self.insist(self.target.compiles, self.target.why_no_kernels)
        self.insist(exact or not self.target.settings.exact, self.target.why_exact)

    def probe(self, call: Callable[[], Any]) -> Any:
        """Runs a real op on tiny tensors, to learn its dtypes and whether it accepts ours."""
        try:
            return call()
        except (RuntimeError, TypeError, ValueError, IndexError, NotImplementedError):
            raise Declined(Reason.INVALID) from None

    # Nodes.

    def _node(
        self, step: str, operands: Sequence[Value | Scalar], like: tuple[torch.dtype, int], **extra: Any
    ) -> Value:
        """`extra` may hold a `payload`, and plain integers to put `before` the operands' registers."""
        self.insist(like[1] <= MAX_RANK, Reason.RANK)
        value = Value(len(self._body), *like)
        registers = [
            each.register if isinstance(each, Value) else self.number(each).register for each in operands
        ]
        reads = [each for each in (*operands, value) if isinstance(each, Value)]
        self._body.append(
            Step(step, value.register, (*extra.get("before", ()), *registers), extra.get("payload"), reads)
        )
        return value

    def _act(self, step: str, operands: Sequence[Value | int], payload: object = None) -> None:
        words = [each.register if isinstance(each, Value) else each for each in operands]
        self._body.append(
            Step(step, 0, words, payload, [each for each in operands if isinstance(each, Value)])
        )

    def value(self, tensor: Tensor, *, weight: bool = False) -> Value:
        self.insist(not tensor.on_host, Reason.HOST_SCALAR)
        if tensor.index not in self._values:
            step = "Weight" if weight else "Value"
            self._values[tensor.index] = self._node(
                step, (), (tensor.dtype, tensor.rank), before=[tensor.index]
            )
        return self._values[tensor.index]

    def apply(
        self, primitive: Primitive, replay: Replay, inputs: Sequence[Value], scalars: Sequence[Number]
    ) -> Value:
        like = (primitive.dtype, max(value.rank for value in inputs))
        return self._node(
            "Apply", [*inputs, *scalars], like, payload=self.target.primitives.handle(primitive, replay)
        )

    def reduce(
        self,
        primitive: Primitive,
        replay: Replay,
        input: Value,
        dims: Sequence[int],
        keep: bool,
        scalars: Sequence[Scalar],
    ) -> Value:
        like = (primitive.dtype, input.rank if keep else input.rank - len(dims))
        handle = self.target.primitives.handle(primitive, replay)
        return self._node(
            "Reduce", [input, *scalars], like, payload=handle, before=[sum(1 << dim for dim in dims), keep]
        )

    def reshape(self, value: Value, sizes: Sequence[Scalar]) -> Value:
        return self._node("Reshape", [value, *sizes], (value.dtype, len(sizes)))

    def view(
        self, value: Value, sizes: Sequence[Scalar], strides: Sequence[Scalar], offset: Scalar = 0
    ) -> Value:
        """As `value.contiguous().as_strided(...)`."""
        return self._node("View", [value, offset, *sizes, *strides], (value.dtype, len(sizes)))

    def concat(self, pieces: Sequence[Value], dim: int) -> Value:
        """Pieces may be empty."""
        return self._node("Concat", pieces, (pieces[0].dtype, pieces[0].rank), before=[dim])

    def constant(self, scalar: Scalar, sizes: Sequence[Scalar], dtype: torch.dtype) -> Value:
        return self._node("Constant", [scalar, *sizes], (dtype, len(sizes)), payload=dtype)

    def arange(self, size: Scalar) -> Value:
        return self._node("Iota", [size], (torch.int64, 1))

    def gather(self, table: Value, dim: int, index: Value) -> Value:
        """As `torch.gather`, but each other dimension of `index` has the table's size or is broadcast.

        The indices are int64, and every one must be in range.
        """
        return self._node("Gather", [table, index], (table.dtype, table.rank), before=[dim])

    # Effects.

    def escape(self, tensor: Tensor) -> None:
        """Readies a tensor for `evaluate` to write. It comes before any `value`."""
        assert not self._values
        self._act("Escape", [tensor.index])

    def evaluate(
        self, *values: Value, writes: Sequence[tuple[Value, Tensor]] = (), read_again: Sequence[Value] = ()
    ) -> None:
        """Computes values of one shape now, in one kernel. The next kernel reads `read_again` anyway."""
        pairs: list[Value | int] = [each for value, tensor in writes for each in (value, tensor.index)]
        self._act("Evaluate", [len(values), len(writes), *values, *pairs, *read_again])

    def store_channels_last(self, image: Value) -> Value:
        """The same value, computed now into a buffer in that layout."""
        return self._node("StoreChannelsLast", [image], (image.dtype, image.rank))

    def assign(self, tensor: Tensor, make: Callable[[], Value]) -> None:
        """Gives a dense tensor the value that `make` builds. It comes before any `value`."""
        assert not self._values
        self._act("PrepareToAssign", [tensor.index])
        self._act("Assign", [tensor.index, make()])

    def scatter_into_result(self, dim: int, index: Value, source: Value) -> None:
        """Adds to the last result, now, as `scatter_add_` does. The index is as for `gather`."""
        self._act("Scatter", [dim, index, source])

    def reserve_draws(self, count: Number) -> tuple[Number, Number]:
        """Moves the GPU's generator on. Gives its seed and its earlier offset, for use as scalars only."""
        seed, offset = (Number(self, len(self._numbers) + each, int) for each in range(2))
        self._numbers.update({object(): seed, object(): offset})
        self._body.append(Step("ReserveDraws", offset.register, (count.register, seed.register)))
        return seed, offset

    def reserve_graph_draws(self, count: Number) -> tuple[Value, Value, Number]:
        """The same in a capture. Gives each replay's seed and first offset, and what to add to that."""
        seed_at, start_at, offset = (Number(self, len(self._numbers) + each, int) for each in range(3))
        self._numbers.update({object(): seed_at, object(): start_at, object(): offset})
        operands = count.register, seed_at.register, start_at.register
        self._body.append(Step("ReserveGraphDraws", offset.register, operands))
        seed, start = (self._node("WordAt", [address], (torch.int64, 0)) for address in (seed_at, start_at))
        return seed, start, offset

    def assert_on_device(self, condition: Value, message: str) -> None:
        self._act("Assert", [condition], message)

    # Results, in order.

    def give(self, value: Value | None, strides: Strides = Strides.CONTIGUOUS, *like: Tensor | None) -> None:
        """Returns a new tensor, or an undefined one. `like` is what `strides` looks at; None is a scalar."""
        if value is None:
            self._act("ReturnNothing", [])
        else:
            self._act(
                "Return", [value, strides, *(-1 if tensor is None else tensor.index for tensor in like)]
            )

    def give_back(self, tensor: Tensor) -> None:
        self._act("ReturnArgument", [tensor.index])

    def give_empty(self, dtype: torch.dtype) -> None:
        self._act("ReturnEmpty", [], dtype)


def trace_lowerings(
    op: table.Op, lowering: table.Lowering, target: Target, descriptions: Sequence[object]
) -> tuple[list[list[Step]], list[list[Step]]]:
    """The steps for each path through a lowering that does not decline, and each other path's refusal."""
    lowerings, refusals = [], []
    choices: list[bool] = []
    while True:
        trace = Trace(op, target, choices)
        try:
            lowering(trace, **trace.bind(descriptions))
            lowerings.append(trace.steps())
        except Declined as declined:
            refusals.append(trace.refusal(declined.reason))
        choices = trace.choices
        while choices and not choices[-1]:
            choices.pop()
        if not choices:
            return lowerings, refusals
        choices[-1] = False
