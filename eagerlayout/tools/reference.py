"""Runs one call again as stock eager, on copies, leaving the program's tensors and random streams alone."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree

from ..lowering.table import Op
from .differences import TOLERANCES

# Results whose size and contents are the backend's own business.
_SCRATCH = {torch.ops.aten.cudnn_batch_norm.default: 3}


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides, gaps and overlaps included."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = tensor.as_strided([span if tensor.numel() else 0], [1])
    return memory.clone().as_strided(tensor.shape, tensor.stride())


def jittered(tensor: torch.Tensor, amount: float, seed: int) -> torch.Tensor:
    """A copy with a random relative error of about `amount` in each element."""
    copy = copy_of(tensor)
    if copy.dtype in TOLERANCES:
        memory = copy.as_strided([copy.untyped_storage().nbytes() // copy.itemsize], [1])
        generator = torch.Generator(copy.device).manual_seed(seed)
        memory.mul_(torch.empty_like(memory).normal_(1, amount, generator=generator))
    return copy


def _named_tensors(name: str, value: object) -> dict[str, torch.Tensor]:
    if isinstance(value, list | tuple):
        return {f"{name}[{i}]": each for i, each in enumerate(value) if isinstance(each, torch.Tensor)}
    return {name: value} if isinstance(value, torch.Tensor) else {}


class Call:
    """An op and its arguments. Make it before the op runs, so that it can replay the same random numbers."""

    def __init__(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any], written: int) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        names = [argument.name for argument in op._schema.arguments]
        self.arguments = dict(zip(names, args, strict=False)) | kwargs
        # By a description such as "argument self".
        self.inputs: dict[str, torch.Tensor] = {}
        self.written: dict[str, torch.Tensor] = {}
        for position, name in enumerate(names):
            tensors = _named_tensors(f"argument {name}", self.arguments.get(name))
            self.inputs |= tensors
            if written >> position & 1:
                self.written |= tensors
        self.gpus = {tensor.device for tensor in self.inputs.values() if tensor.is_cuda}
        self._generators = self._find_generators()
        self._states_before = self.random_states()

    def outputs(self, result: object) -> dict[str, torch.Tensor]:
        """The tensors to which the op gave a meaningful value, by description."""
        if not isinstance(result, tuple):
            return _named_tensors("the result", result) | self.written
        outputs: dict[str, torch.Tensor] = {}
        wanted = self.arguments.get("output_mask") or [True] * len(result)
        for position, (value, is_wanted) in enumerate(zip(result, wanted, strict=False)):
            if is_wanted and position != _SCRATCH.get(self.op):
                outputs |= _named_tensors(f"result {position}", value)
        return outputs | self.written

    def run_on(
        self, values: Mapping[int, torch.Tensor]
    ) -> tuple[dict[str, torch.Tensor], list[torch.Tensor]]:
        """The outputs, and the random states afterwards, with `values[id(tensor)]` in place of each input."""
        args, kwargs = _pytree.tree_map_only(torch.Tensor, lambda t: values[id(t)], (self.args, self.kwargs))
        with self._rewound():
            outputs = self.outputs(self.op(*args, **kwargs))
            return outputs | {name: values[id(t)] for name, t in self.written.items()}, self.random_states()

    def random_states(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self._generators]

    def _find_generators(self) -> list[torch.Generator]:
        # A custom op may draw numbers without saying so.
        if self.op.namespace == "aten" and torch.Tag.nondeterministic_seeded not in self.op.tags:
            return []
        given = [each for each in self.arguments.values() if isinstance(each, torch.Generator)]
        return [
            *given,
            torch.default_generator,
            *(torch.cuda.default_generators[gpu.index] for gpu in self.gpus),
        ]

    @contextlib.contextmanager
    def _rewound(self) -> Iterator[None]:
        now = self.random_states()
        self._set_random_states(self._states_before)
        try:
            yield
        finally:
            self._set_random_states(now)

    def _set_random_states(self, states: Sequence[torch.Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)
