"""Picks the layout that a convolution runs in. The thresholds come from `python -m bench.conv_sweep`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...config.settings import Settings
from ...ir.program import HALVES

# Smaller inputs take less time to convolve than to plan and convert.
MIN_CPU_ELEMENTS = 1 << 12
MIN_GPU_FLOAT32_ELEMENTS = 1 << 16
# In training, a layer with more weights than this for each input element keeps eager's layout. From `python
# -m bench.paired --modes train`.
MAX_CPU_WEIGHTS_PER_ELEMENT = 2
# An input with this few channels is an image, whose conversion only the layers after it can repay.
IMAGE_CHANNELS = 4
# How many channels oneDNN takes at a time, with the widest vectors.
ONEDNN_BLOCK = 16
# cuDNN has channels-last kernels for groups of these widths. Of the others, only wide ones gain.
GROUP_WIDTHS = (4, 8, 16, 32, 64)
MIN_LOOPED_GROUP_WIDTH = 128
# With a larger filter, cuDNN's channels-last kernels for groups gain little, and some lose half. The limit is
# from bfloat16, and serves the other dtypes too.
MAX_GROUPED_TAPS = 32
# Our kernel pads each group to this many channels. On groups of 2 to 6 it takes 5 to 10 times eager's time.
MIN_TRITON_GROUP_WIDTH = 16
# With more than MAX_GROUPED_TAPS taps, our kernel also loses on groups of 16.
MIN_TRITON_GROUP_WIDTH_WITH_MANY_TAPS = 32
# cuDNN's float32 depthwise backward kernels are fast up to 5x5, for channels in multiples of four.
MAX_FLOAT32_DEPTHWISE_TAPS = 25
# On older GPUs Triton uses neither tensor cores nor bfloat16 instructions.
MIN_CAPABILITY = (8, 0)
# The convolution's strides are constants in our kernel's source.
MAX_STRIDE = 16

CUDNN = ("Cudnn", "CudnnTranspose")
_DEPTHWISE = ("CudaDepthwise2d", "CudaDepthwise3d")
_ONEDNN = ("Mkldnn", "MkldnnTranspose")
_SLOW = ("Slow2d", "Slow3d", "SlowDilated2d", "SlowDilated3d", "SlowTranspose2d", "SlowTranspose3d")


@dataclass(frozen=True)
class Convolution:
    """All that a strategy may depend on. `find_conv_plan` in csrc/ops/conv/strategy.cpp fills it in."""

    backend: str
    dtype: torch.dtype
    on_gpu: int
    dims: int
    in_channels: int
    out_channels: int
    groups: int
    # The product of the filter's sizes (9 for 3x3), and that of the strides.
    taps: int
    stride: int
    dilated: int
    transposed: int
    # Whether it has a backward pass.
    trains: int
    # Of the input, rounded down to a power of four.
    elements: int
    eager_channels_last: int
    input_hidden: int
    cudnn_enabled: int
    tf32: int
    deterministic: int = False
    device_index: int = 0
    single_pixel: int = False

    @property
    def scanned_channels(self) -> int:
        """On the side that the kernel slides over: the input's, or the output's if it is transposed."""
        return self.out_channels if self.transposed else self.in_channels

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.in_channels == self.out_channels

    @property
    def has_triton_kernel(self) -> bool:
        if self.dims > 2 or self.dilated or self.stride > MAX_STRIDE:
            return False
        if self.is_depthwise:
            return self.dtype in (*HALVES, torch.float32) and self.groups % 2 == 0 and not self.transposed
        return self.dtype in HALVES and self.in_channels * self.out_channels > 1

    @property
    def needs_triton_for_groups(self) -> bool:
        """Whether cuDNN would transpose it or launch once for each group, and our kernel is faster."""
        width, out_width = self.in_channels // self.groups, self.out_channels // self.groups
        if not self.has_triton_kernel or self.groups == 1 or width < MIN_TRITON_GROUP_WIDTH:
            return False
        changes = width != out_width and out_width >= MIN_TRITON_GROUP_WIDTH
        has_many_taps = self.taps > MAX_GROUPED_TAPS and width >= MIN_TRITON_GROUP_WIDTH_WITH_MANY_TAPS
        return width not in GROUP_WIDTHS or changes or has_many_taps


def suits_triton(device_index: int) -> bool:
    return torch.cuda.get_device_capability(device_index) >= MIN_CAPABILITY


class ConvStrategy(NamedTuple):
    # Torch's name for the backend that eager would use, such as "Cudnn" or "Mkldnn".
    backend: str
    # "channels_last", or "eager" for the layout that eager would use.
    layout: str
    reason: str


def is_understood(conv: Convolution) -> bool:
    """Whether the strides of eager's results are known for this backend."""
    if conv.backend in CUDNN + _ONEDNN:
        return True
    return conv.backend in _DEPTHWISE + _SLOW and not conv.eager_channels_last


def choose(conv: Convolution, settings: Settings) -> ConvStrategy:
    layout, reason = _choose_layout(conv, settings)
    return ConvStrategy(conv.backend, layout, reason)


def _choose_layout(conv: Convolution, settings: Settings) -> tuple[str, str]:
    if not settings.layout or settings.exact:
        return "eager", "hidden layouts are switched off"
    if not is_understood(conv) or not conv.dtype.is_floating_point:
        return "eager", "the backend has no rule"
    if conv.eager_channels_last:
        return "eager", "the program uses channels-last already"
    onednn_faults = (_overruns_onednn_workspace, _is_garbled_by_onednn, _may_be_too_narrow_for_onednn)
    if conv.backend in _ONEDNN and any(meets(conv) for meets in onednn_faults):
        return "eager", "oneDNN's channels-last kernels are faulty for it"
    if conv.on_gpu and _is_misread_by_cudnn(conv):
        return "eager", "cuDNN's channels-last kernels are faulty for it"
    if conv.backend == "CudaDepthwise3d":
        # Not even when forced: its kernel misreads a channels-last volume of one voxel.
        return "eager", "there are no channels-last kernels for it"
    if settings.force:
        return "channels_last", "forced"
    if conv.backend in _ONEDNN:
        return _choose_for_onednn(conv)
    if conv.backend in _SLOW:
        if conv.input_hidden and conv.backend == "Slow2d" and not conv.on_gpu:
            return "channels_last", "its input is channels-last already"
        return "eager", "the backend gains nothing from channels-last"
    if (
        settings.fusion
        and conv.on_gpu
        and conv.cudnn_enabled
        and not conv.deterministic
        and conv.needs_triton_for_groups
        and suits_triton(conv.device_index)
    ):
        return "channels_last", "our kernel is faster than cuDNN's for such groups"
    return _choose_for_cudnn(conv)


def _is_misread_by_cudnn(conv: Convolution) -> bool:
    """cuDNN gets a 3x1 filter over a one-pixel image wrong if there is one output channel, in every dtype.

    Strides cannot tell the layouts apart then. To be safe, this also covers other filters, and one input or
    output channel for each group.
    """
    return bool(conv.single_pixel) and conv.taps > 1 and conv.groups in (conv.in_channels, conv.out_channels)


def _overruns_onednn_workspace(conv: Convolution) -> bool:
    """A strided 1x1 convolution of less than a block of channels, as in RepVGG's stem, corrupts the heap."""
    narrow = conv.scanned_channels // conv.groups < ONEDNN_BLOCK
    return bool(conv.trains) and conv.taps == 1 < conv.stride and narrow


def _is_garbled_by_onednn(conv: Convolution) -> bool:
    """In half precision many weight gradients are garbage, such as a dilated one's at a width of 33.

    So are some results in 3d, such as for a depth of 1. Which ones depends on sizes that no strategy sees.
    """
    return conv.dtype in (torch.bfloat16, torch.float16) and bool(conv.trains or conv.dims == 3)


def _may_be_too_narrow_for_onednn(conv: Convolution) -> bool:
    """On some narrow images a strided convolution crashes if dilated, and is wrong if it reads 1 channel."""
    return conv.stride > 1 and (bool(conv.dilated) or conv.scanned_channels == 1)


def _is_patch_embedding(conv: Convolution) -> bool:
    return conv.in_channels <= IMAGE_CHANNELS and conv.taps == conv.stride > 1 and not conv.transposed


def _choose_for_onednn(conv: Convolution) -> tuple[str, str]:
    weights = conv.in_channels * conv.out_channels // conv.groups * conv.taps
    heavy = weights > max(MAX_CPU_WEIGHTS_PER_ELEMENT * conv.elements, MIN_CPU_ELEMENTS)
    if conv.trains and conv.taps > 1 and heavy:
        return "eager", "converting its weight and that gradient at each step costs more than it saves"
    if conv.input_hidden:
        return "channels_last", "its input is channels-last already"
    if conv.elements < MIN_CPU_ELEMENTS:
        return "eager", "too small to repay a conversion"
    return "channels_last", "oneDNN reorders contiguous inputs and outputs on every call"


def _why_groups_are_slower(conv: Convolution) -> str | None:
    width = conv.in_channels // conv.groups
    if width > 1:
        if conv.taps > MAX_GROUPED_TAPS and width < MIN_LOOPED_GROUP_WIDTH:
            return "cuDNN has no channels-last kernel for groups with this many taps"
        fast = width in GROUP_WIDTHS or width >= MIN_LOOPED_GROUP_WIDTH
        return None if fast else "cuDNN has no channels-last kernel for groups of this width"
    if conv.dilated or conv.out_channels != conv.in_channels:
        return "cuDNN has no channels-last kernel for a dilated or widening depthwise convolution"
    odd = conv.taps > MAX_FLOAT32_DEPTHWISE_TAPS or conv.in_channels % 4 != 0
    if conv.dtype == torch.float32 and conv.trains and odd:
        return "this depthwise convolution's float32 backward pass is slower channels-last"
    return None


def _choose_for_cudnn(conv: Convolution) -> tuple[str, str]:
    if conv.dtype == torch.float64 or not conv.cudnn_enabled:
        return "eager", "there are no channels-last kernels for it"
    if conv.groups > 1 and (reason := _why_groups_are_slower(conv)):
        return "eager", reason
    if conv.dtype != torch.float32:
        return "channels_last", "tensor cores work on channels-last"
    if not conv.tf32:
        return "eager", "without TF32, cuDNN's float32 kernels are contiguous"
    if conv.out_channels <= IMAGE_CHANNELS < conv.in_channels and conv.taps > 1:
        return "eager", "cuDNN's float32 kernels for few output channels are contiguous"
    if conv.input_hidden:
        return "channels_last", "its input is channels-last already"
    if _is_patch_embedding(conv):
        return "eager", "a lone float32 patch embedding does not repay a conversion"
    if conv.elements < MIN_GPU_FLOAT32_ELEMENTS:
        return "eager", "too small to repay a conversion"
    return "channels_last", "tensor cores work on channels-last"
