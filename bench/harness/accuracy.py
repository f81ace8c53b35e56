"""How far one run's tensors are from another's."""

import math
from collections.abc import Iterable, Sequence

import torch

# Logits can take gigabytes. Larger tensors are compared on an evenly spaced sample.
MAX_SAMPLE_ELEMENTS = 2**20

# A tensor's strides, and its values on the CPU, scaled so that a sample has the norm of the whole.
Snapshot = tuple[tuple[int, ...], torch.Tensor]


def snapshot(tensors: Iterable[torch.Tensor]) -> list[Snapshot]:
    snapshots = []
    for tensor in tensors:
        spacing = tensor.numel() // MAX_SAMPLE_ELEMENTS + 1
        while math.gcd(spacing, tensor.numel() or 1) != 1:  # A common factor would skip whole channels.
            spacing += 1
        sample = tensor.detach().flatten()[::spacing].float() * math.sqrt(spacing)
        snapshots.append((tensor.stride(), sample.cpu()))
    return snapshots


def relative_error(actual: Sequence[Snapshot], expected: Sequence[Snapshot]) -> float:
    """The L2 norm of the difference over that of `expected`, taking all the tensors as one vector."""
    difference = reference = 0.0
    for (_, values), (_, expected_values) in zip(actual, expected, strict=True):
        difference += torch.linalg.vector_norm(values - expected_values, dtype=torch.float64).item() ** 2
        reference += torch.linalg.vector_norm(expected_values, dtype=torch.float64).item() ** 2
    return math.sqrt(difference / reference if reference else difference)


def strides_match(actual: Sequence[Snapshot], expected: Sequence[Snapshot]) -> bool:
    return [strides for strides, _ in actual] == [strides for strides, _ in expected]
