"""Which convolutions run as our Triton kernels. `python -m bench.conv_sweep --epilogues` times them.

A *product* is one multiply-add, and a *tap* one position in the filter.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ...ir.convolution import ITERATION_CHANNELS, TILE_CHANNELS
from ...ir.program import VECTOR
from .strategy import Convolution, suits_triton

# The narrowest tile.
MIN_DEPTHWISE_CHANNELS = 8
# Up to this many products for each element read or written, a 1x1 convolution is memory-bound, and our kernel
# is as fast as the libraries'.
MAX_INTENSITY = 110
# Above that intensity our kernel takes up to 1.5 times as long, or twice for a weight's gradient. Up to this
# many products, it loses less GPU time than it saves host time.
MAX_PRODUCTS = 1 << 32
# Our kernel has no split-K: one thread block runs the whole K loop (filter taps x channel blocks), so long
# loops are left to the library. With an odd number of channels, each iteration also waits for its loads.
MAX_ITERATIONS = 128
MAX_ODD_ITERATIONS = 32
# In running this many products, our kernel loses about as much time as cuDNN takes to choose its kernels for
# a new input size. See csrc/ops/conv/shape_history.h.
PRODUCTS_PER_CHOICE = 1 << 41
MIN_LAUNCHES_PER_SIZE = 4
NEVER = -1
# Up to this many products for each output element, our kernel with a norm in its epilogue beats the library's
# followed by a separate pass for the norm.
MAX_DEPTH_FOR_NORM = 2304


class Use(NamedTuple):
    """When to use our kernel. `ConvPlan` in csrc/ops/conv/params.h describes each field."""

    weight_gradient: bool = True
    launches_per_size: int = 0
    for_norm: bool = False


def choose(conv: Convolution, as_matmul: bool, forced: bool, im2col: bool = False) -> Use | None:
    """For a convolution that runs channels-last. None leaves it to the libraries."""
    if not conv.has_triton_kernel:
        return None
    if forced:
        return Use()
    if not conv.on_gpu or not suits_triton(conv.device_index):
        return None
    if conv.is_depthwise:
        return Use() if conv.groups >= MIN_DEPTHWISE_CHANNELS else None
    if conv.groups > 1:
        return Use() if conv.needs_triton_for_groups else None
    return Use(launches_per_size=NEVER, for_norm=True) if im2col else _for_dense(conv, as_matmul)


def _for_dense(conv: Convolution, as_matmul: bool) -> Use | None:
    inputs, outputs = conv.in_channels, conv.out_channels
    iterations = conv.taps * -(-max(inputs, outputs if conv.trains else 0) // ITERATION_CHANNELS)
    if iterations > (MAX_ODD_ITERATIONS if inputs % 2 or outputs % 2 else MAX_ITERATIONS):
        return None
    products = _equivalent_products(conv)
    if products <= MAX_PRODUCTS:
        return Use()
    if inputs % VECTOR:
        return None
    if conv.taps == 1 and outputs % VECTOR == 0 and inputs * outputs <= MAX_INTENSITY * (inputs + outputs):
        return Use(weight_gradient=False)
    launches = PRODUCTS_PER_CHOICE // products
    if as_matmul or launches < MIN_LAUNCHES_PER_SIZE:
        launches = NEVER
    for_norm = not conv.trains and not conv.transposed and inputs * conv.taps <= MAX_DEPTH_FOR_NORM
    return Use(launches_per_size=launches, for_norm=for_norm) if for_norm or launches != NEVER else None


def _equivalent_products(conv: Convolution) -> int:
    """A tile costs the same however few of its channels exist, and more as its loads get narrower."""
    windows = conv.elements // conv.in_channels // (1 if conv.transposed else conv.stride) or 1
    weights = max(conv.in_channels, TILE_CHANNELS) * max(conv.out_channels, TILE_CHANNELS) * conv.taps
    return windows * weights * (VECTOR // math.gcd(conv.in_channels, conv.out_channels, VECTOR))
