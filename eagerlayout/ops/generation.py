"""Which convolutions run as kernels of our own. The limits come from `python -m bench.conv_sweep --epilogues`."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..fusion.program import HALVES
from ..layout.routing import Convolution

# On older GPUs Triton uses neither tensor cores nor bfloat16 instructions.
MIN_CAPABILITY = (8, 0)
# A kernel has its strides written into it.
MAX_STRIDE = 16
# The narrowest tile.
MIN_DEPTHWISE_CHANNELS = 8
# Up to this many products for each element moved, memory limits a 1x1 convolution, and ours is as fast as the
# libraries'.
MAX_INTENSITY = 110
# Beyond it ours takes longer, which up to this many products is less than the host saves.
MAX_PRODUCTS = 1 << 32
# In training there is no tail to take in, and the GPU has more other work to hide the host behind.
MAX_TRAINING_PRODUCTS = 1 << 30
# Channels that are no multiple of eight are loaded a few at a time, which only a short kernel can afford.
MAX_UNALIGNED_PRODUCTS = 1 << 23
# Over this many products ours lose about as long as cuDNN takes to choose a kernel for a new size.
PRODUCTS_PER_CHOICE = 1 << 39
MIN_LAUNCHES_PER_SIZE = 4


class Use(NamedTuple):
    """Each field is described in `Route` in csrc/route.h."""

    weight_gradient: bool = True
    launches_per_size: int = 0


def choose(conv: Convolution, as_matmul: bool, forced: bool) -> Use | None:
    """For a convolution that runs channels-last. None leaves it to the libraries."""
    if not _has_kernel(conv):
        return None
    if forced:
        return Use()
    # A route serves every GPU.
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    if not conv.on_gpu or min(capabilities) < MIN_CAPABILITY:
        return None
    if conv.groups > 1:
        return Use() if conv.groups >= MIN_DEPTHWISE_CHANNELS else None
    return _for_dense(conv, as_matmul)


def _has_kernel(conv: Convolution) -> bool:
    if conv.dims != 2 or conv.dilated or conv.stride > MAX_STRIDE:
        return False
    if conv.groups == conv.in_channels == conv.out_channels:
        return conv.dtype in (*HALVES, torch.float32) and conv.groups % 2 == 0 and not conv.transposed
    return conv.groups == 1 and conv.dtype in HALVES


def _for_dense(conv: Convolution, as_matmul: bool) -> Use | None:
    products = conv.elements * conv.out_channels * conv.taps // (1 if conv.transposed else conv.stride)
    aligned = conv.in_channels % 8 == conv.out_channels % 8 == 0
    most = MAX_UNALIGNED_PRODUCTS if not aligned else MAX_TRAINING_PRODUCTS if conv.trains else MAX_PRODUCTS
    if products <= most:
        return Use()
    intensity = conv.in_channels * conv.out_channels / (conv.in_channels + conv.out_channels)
    if aligned and conv.taps == 1 and intensity <= MAX_INTENSITY:
        return Use(weight_gradient=False)
    launches = PRODUCTS_PER_CHOICE // products
    return None if as_matmul or launches < MIN_LAUNCHES_PER_SIZE else Use(launches_per_size=launches)
