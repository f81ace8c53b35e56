"""One training or inference step of a workload, the same for every variant."""

from typing import Any

import torch

from bench.harness.variants import Variant
from bench.models.workloads import Workload

DTYPES = ("bf16", "fp32")
SEED = 0
LEARNING_RATE = 1e-3
MOMENTUM = 0.9


def default_dtype(device: torch.device) -> str:
    """Most CPUs only emulate bfloat16."""
    return "bf16" if device.type == "cuda" else "fp32"


class Step:
    def __init__(
        self, workload: Workload, variant: Variant, device: torch.device, dtype: str, training: bool
    ) -> None:
        self.model = workload.model.train(training)
        self._program = variant.adapt(self.model)
        self._inputs = tuple(map(variant.adapt_input, workload.inputs))
        self._forward = workload.forward
        self._variant = variant
        self._device_type = device.type
        self._mixed_precision = dtype == "bf16"
        self._optimizer = (
            torch.optim.SGD(self.model.parameters(), LEARNING_RATE, MOMENTUM) if training else None
        )

    def __call__(self, inputs: tuple[Any, ...] | None = None) -> torch.Tensor:
        """Runs on `inputs`, or on the workload's own. The gradients stay in place until the next step."""
        inputs = self._inputs if inputs is None else tuple(map(self._variant.adapt_input, inputs))
        # The output is alive when the scope ends, so a variant that defers work cannot skip any.
        with self._variant.scope():
            return self._infer(inputs) if self._optimizer is None else self._train(inputs, self._optimizer)

    def _infer(self, inputs: tuple[Any, ...]) -> torch.Tensor:
        with torch.no_grad(), self._autocast():
            output, _ = self._forward(self._program, False, *inputs)
        return output

    def _train(self, inputs: tuple[Any, ...], optimizer: torch.optim.Optimizer) -> torch.Tensor:
        optimizer.zero_grad()
        with self._autocast():
            output, loss = self._forward(self._program, True, *inputs)
        assert loss is not None
        loss.backward()
        optimizer.step()
        return output

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device_type, torch.bfloat16, enabled=self._mixed_precision)
