"""Says how a convolution would run, without running it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from .. import native
from ..config.settings import Settings
from ..ops.conv import strategy
from ..ops.conv.strategy import Convolution, ConvStrategy


def conv_route(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Sequence[int] | int = 1,
    padding: Sequence[int] | int = 0,
    dilation: Sequence[int] | int = 1,
    transposed: bool = False,
    output_padding: Sequence[int] | int = 0,
    groups: int = 1,
) -> ConvStrategy:
    """The backend and layout that `torch.convolution` would run these arguments in, and why. Runs nothing."""
    dims = weight.dim() - 2
    stride, padding, dilation, output_padding = (
        list(values) * (dims if len(values) == 1 else 1)
        for values in ([v] if isinstance(v, int) else v for v in (stride, padding, dilation, output_padding))
    )
    backend = torch._C._select_conv_backend(
        input, weight, bias, stride, padding, dilation, transposed, output_padding, groups, None
    )
    extension = native.load()
    memory_format = torch._C._conv_determine_backend_memory_format(input, weight, backend)
    precision = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    conv = Convolution(
        extension.backend_name(backend.value) if extension else backend.name,
        input.dtype,
        on_gpu=input.is_cuda,
        dims=dims,
        in_channels=input.size(1),
        out_channels=weight.size(1) * groups if transposed else weight.size(0),
        groups=groups,
        taps=math.prod(weight.shape[2:]),
        stride=math.prod(stride),
        dilated=math.prod(dilation) != 1,
        transposed=transposed,
        trains=torch.is_grad_enabled()
        and any(each is not None and each.requires_grad for each in (input, weight, bias)),
        elements=1 << (max(input.numel(), 1).bit_length() - 1) // 2 * 2,
        eager_channels_last=dims > 1 and memory_format != torch.contiguous_format,
        input_hidden=extension is not None and extension.state_of(input) == "hidden",
        cudnn_enabled=torch.backends.cudnn.enabled,
        tf32=precision == "tf32",
    )
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    found = (getattr(mode, "settings", None) for mode in modes)
    active = [settings for settings in found if isinstance(settings, Settings)]
    return strategy.choose(conv, active[0] if active else Settings.from_environment())
