"""A quick check of the torch internals that the runtime leans on, for versions it was not tested with."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import _disable_current_modes

from ..config.settings import Settings
from . import process
from .mode import Mode

TESTED_TORCH = ("2.11", "2.14")


def is_tested_torch() -> bool:
    return ".".join(torch.__version__.split(".")[:2]) in TESTED_TORCH


def _program(state_of: Callable[[torch.Tensor], str]) -> tuple[list[torch.Tensor], list[str]]:
    generator = torch.Generator().manual_seed(0)
    x, weight, mean, variance = (
        torch.rand(size, generator=generator, dtype=torch.float32)
        for size in ((2, 8, 6, 6), (8, 8, 3, 3), (8,), (8,))
    )
    weight.requires_grad_()
    hidden = F.conv2d(x, weight, padding=1)
    states = [state_of(hidden)]
    y = F.batch_norm(hidden, mean, variance, training=True).relu_()
    (y.view(2, -1) ** 2).sum().backward()
    doubled = x * 2
    states.append(state_of(doubled))
    x.untyped_storage().copy_(torch.zeros_like(x).untyped_storage())
    adopted = x.new_empty(0)
    adopted.data = y.detach() + 1
    assert weight.grad is not None
    return [hidden.detach(), y.detach(), weight.grad, mean, variance, doubled, adopted], states


def run() -> str | None:
    """None if hidden layouts, deferral and both barriers work on the CPU, or else what went wrong."""
    started = process.start()
    if started is None:
        return "the extension is not available"
    try:
        with (
            _disable_current_modes(),
            torch._C.DisableTorchFunction(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            expected, _ = _program(started.extension.state_of)
            with Mode(started, Settings(force=True, cpu_kernels=False), interpret=False):
                results, states = _program(started.extension.state_of)
            if states != ["hidden", "pending"]:
                return f"expected a hidden and a pending tensor, but they were {' and '.join(states)}"
            torch.testing.assert_close(results, expected, rtol=1e-3, atol=1e-3, check_stride=True)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    finally:
        started.extension.counters(True)
    return None
