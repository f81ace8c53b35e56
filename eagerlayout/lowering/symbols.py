"""What a lowering sees in place of numbers, tensors and graph nodes. C++ fills them in at each call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from .trace import Trace

NumberType = type[bool] | type[int] | type[float]


@dataclass(frozen=True, eq=False)
class Number:
    """A size, a scalar argument or a condition. Testing its truth makes the lowering branch."""

    trace: Trace
    register: int
    type: NumberType
    # Set if it was passed as a 0-dim tensor on the host, which takes part in type promotion.
    tensor_dtype: torch.dtype | None = None

    def _binary(self, step: str, left: Scalar, right: Scalar, result: NumberType | None = None) -> Number:
        a, b = self.trace.number(left), self.trace.number(right)
        result = result or (float if float in (a.type, b.type) else int)
        return self.trace.compute(step, (a.register, b.register), result)

    def __add__(self, other: Scalar) -> Number:
        return self._binary("Add", self, other)

    def __radd__(self, other: Scalar) -> Number:
        return self._binary("Add", other, self)

    def __sub__(self, other: Scalar) -> Number:
        return self._binary("Subtract", self, other)

    def __rsub__(self, other: Scalar) -> Number:
        return self._binary("Subtract", other, self)

    def __mul__(self, other: Scalar) -> Number:
        return self._binary("Multiply", self, other)

    def __rmul__(self, other: Scalar) -> Number:
        return self if isinstance(other, int) and other == 1 else self._binary("Multiply", other, self)

    def __truediv__(self, other: Scalar) -> Number:
        return self._binary("Divide", self, other, float)

    def __rtruediv__(self, other: Scalar) -> Number:
        return self._binary("Divide", other, self, float)

    def __floordiv__(self, other: Scalar) -> Number:
        """For whole numbers that are not negative."""
        return self._binary("FloorDivide", self, other, int)

    def __eq__(self, other: Scalar) -> Number:  # type: ignore[override]
        return self._binary("Equal", self, other, bool)

    def __ne__(self, other: Scalar) -> Number:  # type: ignore[override]
        return ~(self == other)

    def __lt__(self, other: Scalar) -> Number:
        return self._binary("Less", self, other, bool)

    def __le__(self, other: Scalar) -> Number:
        return self._binary("LessEqual", self, other, bool)

    def __gt__(self, other: Scalar) -> Number:
        return self._binary("Less", other, self, bool)

    def __ge__(self, other: Scalar) -> Number:
        return self._binary("LessEqual", other, self, bool)

    def __and__(self, other: Scalar) -> Number:
        return self._binary("And", self, other, bool)

    def __or__(self, other: Scalar) -> Number:
        return self._binary("Or", self, other, bool)

    def __invert__(self) -> Number:
        return self.trace.compute("Not", (self.register,), bool)

    def __bool__(self) -> bool:
        return self.trace.branch(self)

    def choose(self, if_true: Scalar, if_false: Scalar) -> Number:
        """A conditional between whole numbers, with no branch."""
        return self * if_true + ~self * if_false


Scalar = Number | int | float


@dataclass(frozen=True, eq=False)
class Value:
    """A node of the pending graph."""

    register: int
    dtype: torch.dtype
    rank: int


@dataclass(frozen=True, eq=False)
class Tensor:
    """One of the op's tensor arguments."""

    trace: Trace
    # Among the call's defined tensors.
    index: int
    dtype: torch.dtype
    rank: int
    # A 0-dim CPU tensor in an op on the GPU, or a Python number that torch has wrapped.
    on_host: bool
    wrapped: bool

    def size(self, dim: int) -> Number:
        return self.trace.compute("Size", (self.index, dim % self.rank), int)

    @property
    def sizes(self) -> list[Number]:
        return [self.size(dim) for dim in range(self.rank)]

    @property
    def strides(self) -> list[Number]:
        return [self.trace.compute("Stride", (self.index, dim), int) for dim in range(self.rank)]

    @property
    def numel(self) -> Number:
        return self.trace.compute("Numel", (self.index,), int)

    def _fact(self, step: str, others: Sequence[Tensor] = ()) -> Number:
        return self.trace.compute(step, (self.index, *(other.index for other in others)), bool)

    def is_hidden(self) -> Number:
        return self._fact("IsHidden")

    def is_pending(self) -> Number:
        return self._fact("IsPending")

    def is_lazy(self) -> Number:
        return self._fact("IsLazy")

    def can_defer_write(self) -> Number:
        """Whether it is plain, and a write to it could stay pending."""
        return self._fact("CanDeferWrite")

    def is_foldable(self) -> Number:
        """Whether it is a convolution that has not run, or an affine function of one."""
        return self._fact("IsFoldable")

    def is_rebindable(self) -> Number:
        """Whether it is all of a lazy storage, which can simply take a new value."""
        return self._fact("IsRebindable")

    def is_dense(self) -> Number:
        return self._fact("IsDense")

    def is_contiguous(self) -> Number:
        return self._fact("IsContiguous")

    def is_aligned(self) -> Number:
        """Whether eager's would start at a multiple of 16 bytes."""
        return self._fact("IsAligned")

    def suggests_channels_last(self) -> Number:
        return self._fact("IsChannelsLast")

    def has_plain_format(self) -> Number:
        """Whether it is either contiguous or channels-last. Eager's kernels disagree about other inputs."""
        return self.is_dense() & (self.is_contiguous() != self.suggests_channels_last())

    def broadcasts_with(self, others: Sequence[Tensor]) -> Number:
        return self._fact("Broadcast", others)

    def receives(self, others: Sequence[Tensor]) -> Number:
        """Whether the others broadcast to its shape."""
        return self._fact("BroadcastTo", others)

    def is_separate_from(self, other: Tensor) -> Number:
        """Whether the two have different storages, or are the very same elements."""
        return self._fact("Separate", [other])

    def is_in_range(self, low: Scalar, high: Scalar, ignored: Scalar) -> Number:
        """Whether each index is at least `low` and below `high`, or is `ignored`. Reads a CPU tensor."""
        numbers = (self.trace.number(each).register for each in (low, high, ignored))
        return self.trace.compute("InRange", (self.index, *numbers), bool)

    def is_disjoint_from(self, other: Tensor) -> Number:
        return self._fact("Disjoint", [other])
