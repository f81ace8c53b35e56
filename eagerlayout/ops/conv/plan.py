"""Plans a convolution: whether it is deferred for folding, and what goes to fusion or to the backend."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ...ir.program import HALVES
from ...lowering import elementwise
from ...lowering.symbols import Value
from ...lowering.trace import Target, Trace
from ..algebra import reduction
from . import strategy, triton_choice

aten = torch.ops.aten

# Up to this many input elements, a matmul's launch costs more than its kernel, whatever its alignment.
MAX_UNALIGNED_MATMUL_ELEMENTS = 1 << 16
# Im2col writes several times the input's size, which only a network's large first layer repays.
MIN_IM2COL_TAPS = 25
MIN_IM2COL_TAPS_OF_ONE_CHANNEL = 9
MIN_IM2COL_ELEMENTS = 1 << 20
MIN_IM2COL_OUT_CHANNELS = 32


@dataclass(frozen=True)
class ConvPlan:
    """Mirrors `ConvPlan` in csrc/ops/conv/params.h, which says what each field means."""

    label: str
    managed: bool = False
    channels_last: bool = False
    deferred: bool = False
    as_matmul: bool = False
    im2col: bool = False
    generated: bool = False
    generates_weight_gradient: bool = False
    launches_per_size: int = 0
    generates_for_norm: bool = False
    has_cudnn_epilogue: bool = False
    prepacks: bool = False
    add_bias: object = None
    sum_bias: object = None


def _is_worth_im2col(conv: strategy.Convolution, forced: bool) -> bool:
    plain = conv.groups == 1 and not (conv.dilated or conv.transposed)
    has_many_taps = conv.taps >= (MIN_IM2COL_TAPS if conv.in_channels > 1 else MIN_IM2COL_TAPS_OF_ONE_CHANNEL)
    stem = conv.dtype in HALVES and conv.in_channels <= strategy.IMAGE_CHANNELS and has_many_taps
    large = conv.elements >= MIN_IM2COL_ELEMENTS and conv.out_channels >= MIN_IM2COL_OUT_CHANNELS
    return plain and stem and (forced or (large and conv.backend == "Cudnn"))


def lower(conv: strategy.Convolution, target: Target) -> ConvPlan:
    settings = target.settings
    chosen = strategy.choose(conv, settings)
    label = f"{chosen.backend}, {chosen.layout}: {chosen.reason}"
    channels_last = chosen.layout == "channels_last" or bool(conv.eager_channels_last)
    worthwhile = channels_last or conv.on_gpu or settings.force or conv.elements >= strategy.MIN_CPU_ELEMENTS
    if (
        settings.exact
        or not strategy.is_understood(conv)
        or not conv.dtype.is_floating_point
        or not worthwhile
    ):
        return ConvPlan(label)

    # cuDNN adds the bias, and sums its gradient, in kernels of their own.
    on_cudnn = conv.backend in strategy.CUDNN or bool(conv.on_gpu and channels_last)
    add_bias = sum_bias = None
    if target.compiles and (on_cudnn or settings.force):
        trace = Trace(aten.add.Tensor, target)
        elementwise.apply(trace, aten.add.Tensor, Value(0, conv.dtype, 1), Value(1, conv.dtype, 1))
        add_bias = trace.steps()[-1].payload
        dims = [0, *range(2, conv.dims + 2)]
        sum_bias = target.primitives.handle(*reduction("sum", conv.dtype, conv.dtype, dims, False))
    like_gpu = target.compiles and not target.in_cpp
    im2col = channels_last and like_gpu and _is_worth_im2col(conv, settings.force)
    has_epilogue = conv.backend == "Cudnn" and channels_last and conv.dims == 2 and conv.groups == 1
    aligned = (im2col or conv.in_channels % 8 == 0) and conv.out_channels % 8 == 0
    has_epilogue &= conv.dtype != torch.float64 and aligned
    # cuDNN hands 1x1 convolutions to cuBLAS itself. In float32 the two follow different TF32 switches.
    as_matmul = conv.taps == conv.stride == conv.groups == 1 and not conv.transposed and conv.dtype in HALVES
    as_matmul &= channels_last and (settings.force or bool(conv.on_gpu))
    as_matmul &= aligned or conv.elements <= MAX_UNALIGNED_MATMUL_ELEMENTS
    use = None
    if channels_last and like_gpu:
        use = triton_choice.choose(conv, as_matmul, settings.force, im2col)
    onednn_runs_it = conv.backend == "Mkldnn" and not (as_matmul or im2col or use)
    return ConvPlan(
        f"{label}; its few channels are unfolded" if im2col else label,
        managed=True,
        channels_last=channels_last,
        deferred=settings.folding,
        as_matmul=as_matmul,
        im2col=im2col,
        generated=use is not None,
        generates_weight_gradient=use is not None and use.weight_gradient,
        launches_per_size=use.launches_per_size if use else 0,
        generates_for_norm=use is not None and use.for_norm,
        has_cudnn_epilogue=has_epilogue,
        prepacks=onednn_runs_it and channels_last and conv.dims == 2,
        add_bias=add_bias,
        sum_bias=sum_bias,
    )
