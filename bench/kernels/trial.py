"""Measures one block under one variant, and the copy bandwidth that it is held against."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from bench.harness import accuracy, profiling, timing
from bench.harness.trial import GIB, Record, Trial
from bench.harness.variants import VARIANTS, Variant
from bench.kernels.blocks import BLOCKS, Block

WALL_SECONDS = 0.02


def copy_bytes_per_ms(device: torch.device, small: bool) -> float:
    """Bytes read plus bytes written."""
    source = torch.randn(2**20 if small else 2**28, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / timing.gpu_ms(lambda: target.copy_(source), device)


class _Pass:
    """A block's forward pass, alone or with its backward pass."""

    def __init__(self, block: Block, inputs: list[Tensor], backward: bool) -> None:
        self._block = block
        self._inputs = [
            tensor.detach().requires_grad_(backward and spec.differentiable)
            for tensor, spec in zip(inputs, block.inputs, strict=True)
        ]
        self._leaves = [tensor for tensor in self._inputs if tensor.requires_grad]
        self._output_gradient = torch.randn_like(block.function(*inputs)) if backward else None

    def bind(self, variant: Variant) -> Callable[[], list[Tensor]]:
        function = variant.adapt(self._block.function)

        def run() -> list[Tensor]:
            with variant.scope():
                results = [function(*self._inputs)]
                if self._leaves:
                    # As the next layer would, so that no variant merges the two passes.
                    results[0].detach().as_strided((1,), (1,)).flip(0)
                    results += torch.autograd.grad(results[0], self._leaves, self._output_gradient)
            return results

        return run

    def minimum_bytes(self, results: list[Tensor]) -> int:
        moved = [*self._inputs, *results]
        rereads = self._block.forward_rereads
        if self._output_gradient is not None:
            moved.append(self._output_gradient)
            rereads += self._block.backward_rereads or 0
        return sum(tensor.nbytes for tensor in moved) + rereads * self._inputs[0].nbytes


@dataclass
class BlockTrial(Trial):
    block: str
    variant: str
    small: bool

    @property
    def subject(self) -> str:
        return self.block

    def identity(self) -> Record:
        return {"block": self.block, "variant": self.variant}

    def expected_bytes(self) -> int:
        return 4 * GIB

    def load(self) -> Record:
        self._variant = VARIANTS[self.variant]()
        return {}

    def prepare(self) -> Record:
        torch.manual_seed(0)
        block = BLOCKS[self.block]
        inputs = [spec.make(self.device, self.small) for spec in block.inputs]
        self._runs: dict[str, timing.Run] = {}
        self._passes: dict[str, Record] = {}
        for name in ("forward",) if block.backward_rereads is None else ("forward", "with_backward"):
            work = _Pass(block, inputs, backward=name == "with_backward")
            self._runs[name] = run = work.bind(self._variant)
            self._variant.warm_up(run, self.device)
            results = run()
            pairs = zip(accuracy.snapshot(results), accuracy.snapshot(work.bind(Variant())()), strict=True)
            # Each result on its own, or a small parameter's gradient would be lost beside the input's.
            errors = [accuracy.relative_error([actual], [expected]) for actual, expected in pairs]
            worst = torch.tensor(errors).max().item()  # Unlike the built-in, this keeps a NaN.
            self._passes[name] = {"bytes": work.minimum_bytes(results), "error": worst}
        self._variant.wait()
        return {"passes": self._passes}

    def measure(self) -> Record:
        for name, run in self._runs.items():
            self._passes[name] |= timing.time_steps(run, self.device, WALL_SECONDS)
            self._passes[name] |= {"gpu_ms": timing.gpu_ms(run, self.device), **self._variant.count(run)}
        return {"passes": self._passes}

    def profile(self) -> Record:
        for name, run in self._runs.items():
            self._passes[name] |= profiling.summarize(profiling.record_kernels(run))
        self._variant.wait()
        return {"passes": self._passes}

    def close(self) -> Record:
        self._variant.close()
        return {}
