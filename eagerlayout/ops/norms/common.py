"""What the normalisations share."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ...ir.program import widened
from ...lowering.elementwise import FLOATS
from ...lowering.reasons import Reason
from ...lowering.symbols import Scalar, Tensor
from ...lowering.trace import Trace


def check_operands(
    trace: Trace, input: Tensor, parameters: Sequence[Tensor | None], sizes: Sequence[Scalar]
) -> None:
    """Parameters have `sizes`, and all one dtype: the input's, or float32 beside half precision."""
    present = [parameter for parameter in parameters if parameter is not None]
    dtypes = {parameter.dtype for parameter in present}
    trace.insist(
        input.dtype in FLOATS and dtypes in (set(), {input.dtype}, {widened(input.dtype)}), Reason.DTYPE
    )
    for parameter in present:
        trace.require_sizes(parameter, sizes)


def sample(trace: Trace, tensor: Tensor | None, *sizes: int) -> torch.Tensor | None:
    """A tiny stand-in for a probe. The dtypes of a norm's statistics vary with the device and the version."""
    return torch.ones(sizes, dtype=tensor.dtype, device=trace.target.device) if tensor else None
