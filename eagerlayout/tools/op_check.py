"""Runs one op through the runtime, and compares what came of it with stock eager on the same inputs.

Pending values are only peeked at, so chains go on growing: each op is checked in the kernel that fuses it
with the ops before it. Errors do not add up, since eager is given the runtime's own inputs.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Sequence
from typing import Any

import torch

from ..compile import pool
from ..lowering import elementwise, table
from ..ops import classify
from ..ops.layouts import Constraint
from ..runtime.mode import Mode
from ..runtime.process import Event
from . import differences, reference

Key = torch._C.DispatchKey

# How many jittered runs measure an op's sensitivity to rounding, and by what factor a result may exceed it.
JITTERED_RUNS = 4
SENSITIVITY_MARGIN = 2.0

_thread = threading.local()


def note_event(event: Event) -> None:
    """A deferred convolution runs within a later op's check, which must then allow for its rounding."""
    if event.kind == "convolution":
        _thread.convolved = True


def run_unchecked(mode: Mode, op: table.Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    extension = mode.runtime.extension
    with contextlib.ExitStack() as stack:
        stack.callback(extension.set_inside_check, extension.set_inside_check(True))
        stack.enter_context(mode)
        # A Python handler runs without these keys, but kernels that call other ops rely on them.
        keys = [Key.Conjugate, Key.Negative, Key.ZeroTensor]
        for key in [*keys, Key.ADInplaceOrView] if op._opname.startswith("_foreach_") else keys:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        return op(*args, **kwargs)


class OpCheck:
    """Call `run`, and then `find_problem`."""

    def __init__(self, mode: Mode, op: table.Op, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._mode = mode
        self._extension = mode.runtime.extension
        rule = classify.classify(*table.name_of(op), mode.settings)
        self.call = reference.Call(op, args, kwargs, rule.written)
        # A check reads values back, which a capture forbids and which would stall a side stream. Nothing
        # tells when a non-blocking copy has landed.
        readable = not self.call.arguments.get("non_blocking") and all(
            torch.cuda.current_stream(gpu) == torch.cuda.default_stream(gpu) for gpu in self.call.gpus
        )
        # Any other op runs eager's own kernel, so only the values that it was handed can be wrong.
        self.compares = readable and (
            rule.has_lowerings
            or rule.weights != 0
            or rule.constraint != Constraint.EAGER
            or rule.kind != classify.Kind.READS
        )
        # Whether the op needed a kernel that was not compiled yet, and so ran without it.
        self.missed_kernel = False
        self._states = {id(t): self._extension.state_of(t) for t in self.call.inputs.values() if readable}
        _thread.convolved = False
        self._values = {
            id(tensor): reference.copy_of(self._peek(tensor))
            for tensor in self.call.inputs.values()
            if self.compares or self._states.get(id(tensor)) in ("pending", "hidden")
        }

    def run(self) -> Any:
        replays = self._replays()
        result = run_unchecked(self._mode, self.call.op, self.call.args, self.call.kwargs)
        self.missed_kernel = self._awaited_kernels(replays)
        return result

    def find_problem(self, result: object) -> str | None:
        return self._check_inputs() or (self._check_outputs(result) if self.compares else None)

    def _replays(self) -> int:
        return self._extension.counters(False)["replays"]

    def _awaited_kernels(self, replays_before: int) -> bool:
        fuses = self.call.gpus and self._mode.settings.fusion
        if not fuses or self._replays() == replays_before or not pool.available():
            return False
        self._mode.runtime.kernels.wait()
        return True

    def _peek(self, tensor: torch.Tensor) -> torch.Tensor:
        replays = self._replays()
        value = self._extension.peek(tensor)
        return self._extension.peek(tensor) if self._awaited_kernels(replays) else value

    def _tolerance(self, *tensors: torch.Tensor) -> float:
        dtypes = {tensor.dtype for tensor in tensors}
        if _thread.convolved and self.call.gpus and torch.float32 in dtypes:
            dtypes.add(torch.float16)  # TF32 has as many digits, and cuDNN's fast algorithms few more.
        return differences.tolerance_for(dtypes)

    def _check_inputs(self) -> str | None:
        """Checks each input that the op stored, since that may take another kernel than the peek did."""
        if self.call.written:
            return None  # An input may have changed through an alias.
        for name, tensor in self.call.inputs.items():
            state = self._states.get(id(tensor))
            if state in ("pending", "hidden") and self._extension.state_of(tensor) != state:
                before, after = self._values[id(tensor)], reference.copy_of(self._peek(tensor))
                self._values[id(tensor)] = after
                if problem := self._check_stored(after, before):
                    return f"{name}, once stored, {problem}"
        return None

    def _check_stored(self, stored: torch.Tensor, peeked: torch.Tensor) -> str | None:
        # One of the two may have been folded and the other not, so errors go by the largest element.
        tolerance = self._tolerance(peeked)
        return differences.value_difference(
            stored, peeked, tolerance, lambda: tolerance * differences.largest(peeked)
        )

    def _check_outputs(self, result: object) -> str | None:
        written = {id(tensor) for tensor in self.call.written.values()}
        values = {
            key: reference.copy_of(each) if key in written else each for key, each in self._values.items()
        }
        try:
            wanted, random_states = self.call.run_on(values)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"it succeeded, but in eager it raises {error!r}"
        if not all(map(torch.equal, random_states, self.call.random_states())):
            return "it left the random stream in another state than eager does"
        for name, tensor in self.call.outputs(result).items():
            want = wanted.get(name)
            if want is None or want.layout != torch.strided:
                continue
            problem = differences.metadata_difference(tensor, want) or self._check_value(name, tensor, want)
            if problem:
                return f"{name} {problem}"
        return None

    def _check_value(self, name: str, tensor: torch.Tensor, want: torch.Tensor) -> str | None:
        got = self._peek(tensor)
        tolerance = self._tolerance(want, *self._values.values())
        strict = self.call.op in _stepwise_ops() and not _thread.convolved
        slack = None if strict else functools.partial(self._sensitivity, name, want, tolerance)
        return differences.value_difference(got, want, tolerance, slack)

    def _sensitivity(self, name: str, want: torch.Tensor, tolerance: float) -> float:
        """How far eager's own result moves when its inputs move by half the tolerance.

        Where terms cancel, as in the gradient of a bias before a batch norm, a result is all rounding error.
        """
        seeds = itertools.count()
        distances = []
        for _ in range(JITTERED_RUNS):
            values = {
                key: reference.jittered(each, tolerance / 2, next(seeds))
                for key, each in self._values.items()
            }
            distances.append(differences.largest(self.call.run_on(values)[0][name] - want))
        return SENSITIVITY_MARGIN * max(distances)


@functools.cache
def _stepwise_ops() -> frozenset[table.Op | None]:
    """Exact ops that cancel no terms. Some, like `floor`, would answer a jitter with a whole step."""
    ops = [op for op, row in elementwise.POINTWISE.items() if row.exact and not row.affine]
    return frozenset([*ops, *map(elementwise.in_place_variant, ops), *map(elementwise.out_variant, ops)])
