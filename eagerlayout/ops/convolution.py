"""How a routed convolution is run: what waits for folding, and what is left to fusion or to the backend."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ..fusion.program import HALVES
from ..layout import routing
from . import elementwise
from .algebra import reduction
from .symbols import Value
from .trace import Target, Trace

aten = torch.ops.aten

# Up to here the launch costs more than the kernel, whatever its alignment.
MAX_UNALIGNED_MATMUL_ELEMENTS = 1 << 16
# Unfolding an image costs a pass over several times its size, which only a large stem repays.
MIN_UNFOLDED_TAPS = 25
MIN_UNFOLDED_ELEMENTS = 1 << 20
MIN_UNFOLDED_OUT_CHANNELS = 32
# A generated kernel has its strides written into it.
MAX_GENERATED_STRIDE = 16
# From `python -m bench.conv_sweep --epilogues`. Up to this many products for each element moved, memory
# limits a 1x1 convolution, and ours is as fast as the libraries'.
MAX_GENERATED_INTENSITY = 110
# Beyond it ours takes a quarter longer, which up to this many products is less than the host saves.
MAX_GENERATED_PRODUCTS = 1 << 32
# In training there is no tail to take in, and the GPU has more other work to hide the host behind.
MAX_GENERATED_TRAINING_PRODUCTS = 1 << 30
# Channels that are no multiple of eight are loaded a few at a time, which only a short kernel can afford.
MAX_GENERATED_UNALIGNED_PRODUCTS = 1 << 23
# On older GPUs Triton uses neither tensor cores nor bfloat16 instructions.
MIN_GENERATED_CAPABILITY = (8, 0)
# The narrowest tile.
MIN_GENERATED_DEPTHWISE_CHANNELS = 8


@dataclass(frozen=True)
class Lowering:
    """Mirrors `Route` in csrc/route.h, which says what each field means."""

    label: str
    managed: bool = False
    channels_last: bool = False
    deferred: bool = False
    as_matmul: bool = False
    unfolds: bool = False
    generated: bool = False
    fuses_relu: bool = False
    fuses_residual: bool = False
    prepacks: bool = False
    add_bias: object = None
    sum_bias: object = None


def _is_worth_unfolding(conv: routing.Convolution, forced: bool) -> bool:
    plain = conv.dims == 2 and conv.groups == 1 and not (conv.dilated or conv.transposed or conv.trains)
    stem = (
        conv.dtype in HALVES and conv.in_channels <= routing.IMAGE_CHANNELS and conv.taps >= MIN_UNFOLDED_TAPS
    )
    large = conv.elements >= MIN_UNFOLDED_ELEMENTS and conv.out_channels >= MIN_UNFOLDED_OUT_CHANNELS
    return plain and stem and (forced or (large and conv.backend == "Cudnn"))


def _can_be_generated(conv: routing.Convolution) -> bool:
    if conv.dims != 2 or conv.dilated or conv.transposed or conv.stride > MAX_GENERATED_STRIDE:
        return False
    if conv.groups == conv.in_channels == conv.out_channels:
        return conv.dtype in (*HALVES, torch.float32) and conv.groups % 2 == 0
    return conv.taps == conv.groups == 1 and conv.dtype in HALVES


def _is_worth_generating(conv: routing.Convolution) -> bool:
    # A route serves every GPU.
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    if not conv.on_gpu or min(capabilities) < MIN_GENERATED_CAPABILITY:
        return False
    if conv.groups > 1:
        return conv.groups >= MIN_GENERATED_DEPTHWISE_CHANNELS
    intensity = conv.in_channels * conv.out_channels / (conv.in_channels + conv.out_channels)
    products = conv.elements * conv.out_channels // conv.stride
    if conv.in_channels % 8 or conv.out_channels % 8:
        return products <= MAX_GENERATED_UNALIGNED_PRODUCTS
    most = MAX_GENERATED_TRAINING_PRODUCTS if conv.trains else MAX_GENERATED_PRODUCTS
    return intensity <= MAX_GENERATED_INTENSITY or products <= most


def lower(conv: routing.Convolution, target: Target) -> Lowering:
    settings = target.settings
    route = routing.route(conv, settings)
    label = f"{route.backend}, {route.layout}: {route.reason}"
    channels_last = route.layout == "channels_last" or bool(conv.eager_channels_last)
    worthwhile = channels_last or conv.on_gpu or settings.force or conv.elements >= routing.MIN_CPU_ELEMENTS
    if (
        settings.exact
        or not routing.is_understood(conv)
        or not conv.dtype.is_floating_point
        or not worthwhile
    ):
        return Lowering(label)

    # cuDNN adds the bias, and sums its gradient, in kernels of their own.
    on_cudnn = conv.backend in routing.CUDNN or bool(conv.on_gpu and channels_last)
    add_bias = sum_bias = None
    if target.compiles and (on_cudnn or settings.force):
        trace = Trace(aten.add.Tensor, target)
        elementwise.apply(trace, aten.add.Tensor, Value(0, conv.dtype, 1), Value(1, conv.dtype, 1))
        add_bias = trace.steps()[-1].payload
        dims = [0, *range(2, conv.dims + 2)]
        sum_bias = target.primitives.handle(*reduction("sum", conv.dtype, conv.dtype, dims, False))
    unfolds = (
        channels_last and target.compiles and settings.folding and _is_worth_unfolding(conv, settings.force)
    )
    has_epilogue = conv.backend == "Cudnn" and channels_last and conv.dims == 2 and conv.groups == 1
    aligned = (unfolds or conv.in_channels % 8 == 0) and conv.out_channels % 8 == 0
    has_epilogue &= conv.dtype != torch.float64 and aligned
    # cuDNN hands these to cuBLAS itself. In float32 the two follow different TF32 switches.
    as_matmul = conv.taps == conv.stride == conv.groups == 1 and not conv.transposed and conv.dtype in HALVES
    as_matmul &= channels_last and (settings.force or bool(conv.on_gpu))
    as_matmul &= aligned or conv.elements <= MAX_UNALIGNED_MATMUL_ELEMENTS
    generated = channels_last and target.compiles and _can_be_generated(conv)
    generated = generated and (settings.force or _is_worth_generating(conv))
    onednn_runs_it = conv.backend == "Mkldnn" and not (as_matmul or unfolds or generated)
    return Lowering(
        f"{label}; its few channels are unfolded" if unfolds else label,
        managed=True,
        channels_last=channels_last,
        deferred=settings.folding,
        as_matmul=as_matmul,
        unfolds=unfolds,
        generated=generated,
        fuses_relu=has_epilogue,
        fuses_residual=has_epilogue,
        prepacks=onednn_runs_it and channels_last and conv.dims == 2,
        add_bias=add_bias,
        sum_bias=sum_bias,
    )
