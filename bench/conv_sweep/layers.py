"""The convolutions to sweep."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Layer:
    in_channels: int
    out_channels: int
    kernel: int
    size: int  # Of each spatial dimension of the input.
    stride: int = 1
    groups: int = 1
    dilation: int = 1
    transposed: bool = False
    rank: int = 2
    batch: int = 128

    @property
    def channels_last(self) -> torch.memory_format:
        return torch.channels_last_3d if self.rank == 3 else torch.channels_last

    @property
    def arguments(self) -> tuple[Any, ...]:
        """What `torch.convolution` takes after the bias."""
        is_patch_embedding = self.kernel == self.stride
        padding = 0 if is_patch_embedding else self.dilation * (self.kernel - 1) // 2
        return (
            self._spatial(self.stride, 1),
            self._spatial(padding, 0),
            self._spatial(self.dilation, 1),
            self.transposed,
            self._spatial(0, 0),
            self.groups,
        )

    def operands(
        self, device: torch.device, dtype: torch.dtype, layout: torch.memory_format
    ) -> tuple[Tensor, Tensor]:
        """A random input and weight."""
        whole, grouped = self.out_channels, self.in_channels
        if self.transposed:
            whole, grouped = grouped, whole
        input_shape = (self.batch, self.in_channels, *self._spatial(self.size, 1))
        weight_shape = (whole, grouped // self.groups, *self._spatial(self.kernel, 1))
        return (
            torch.empty(input_shape, device=device, dtype=dtype, memory_format=layout).normal_(),
            torch.empty(weight_shape, device=device, dtype=dtype, memory_format=layout).normal_(0, 0.05),
        )

    def shrunk(self) -> "Layer":
        """A size for trying the sweep on a CPU."""
        return replace(self, batch=2, size=min(self.size, max(4, 2 * self.kernel)))

    def _spatial(self, value: int, filler: int) -> list[int]:
        # ATen runs a 1d convolution as a 2d one of height 1, but makes its input contiguous first.
        return [filler, value] if self.rank == 1 else [value] * self.rank


def _depthwise(channels: int, kernel: int, size: int, **options: Any) -> Layer:
    return Layer(channels, channels, kernel, size, groups=channels, **options)


LAYERS = {
    "1x1 c64-256": Layer(64, 256, 1, 56),
    "1x1 c1024-256": Layer(1024, 256, 1, 14),
    "1x1 s2": Layer(256, 512, 1, 56, stride=2),
    "1x1 c58": Layer(58, 58, 1, 28),  # Channels that miss tensor-core alignment.
    "3x3 c64": Layer(64, 64, 3, 56),
    "3x3 c512": Layer(512, 512, 3, 7),
    "3x3 s2": Layer(128, 128, 3, 56, stride=2),
    "3x3 c64-3": Layer(64, 3, 3, 56),
    "stem 7x7": Layer(3, 64, 7, 224, stride=2),
    "stem 3x3": Layer(3, 32, 3, 224, stride=2),
    "patch 4": Layer(3, 128, 4, 224, stride=4, batch=64),
    "patch 16": Layer(3, 768, 16, 224, stride=16, batch=64),
    **{
        f"group width {width}": Layer(channels, channels, 3, 28, groups=channels // width, batch=64)
        for width in (2, 4, 6, 8, 12, 16, 24, 32, 56, 64, 112, 128)
        for channels in [256 // width * width]
    },
    "group 1x1": Layer(240, 240, 1, 28, groups=3, batch=64),
    **{f"group taps {kernel**2}": Layer(256, 256, kernel, 28, groups=16, batch=64) for kernel in (5, 7)},
    **{
        f"group taps {kernel} 1d": Layer(256, 256, kernel, 2048, groups=16, rank=1, batch=32)
        for kernel in (15, 31, 41)
    },
    **{
        f"group taps {kernel**rank} of {width}": Layer(
            192, 192, kernel, size, 1, 192 // width, rank=rank, batch=32
        )
        for kernel, rank, size in ((15, 1, 2048), (5, 2, 45), (41, 1, 2048), (7, 2, 45), (127, 1, 1024))
        for width in (4, 12, 16, 32, 48)
    },
    # As in the discriminators of vocoders.
    **{
        f"group strided {width}-{2 * width}": Layer(256, 512, 41, 2048, 4, 256 // width, rank=1, batch=32)
        for width in (4, 16, 32)
    },
    **{
        f"group widens {width}-{2 * width}": Layer(256, 512, 3, 28, groups=256 // width, batch=64)
        for width in (8, 16, 32)
    },
    **{
        f"depthwise {kernel} s{stride}": _depthwise(192, kernel, 28, stride=stride)
        for kernel in (3, 5, 7)
        for stride in (1, 2)
    },
    "depthwise c58": _depthwise(58, 3, 28),
    "depthwise x2": Layer(96, 192, 3, 28, groups=96),
    "depthwise dilated": _depthwise(192, 3, 28, dilation=2),
    "dilated 2": Layer(256, 256, 3, 64, dilation=2, batch=16),
    "dilated 12": Layer(256, 256, 3, 64, dilation=12, batch=16),
    "transposed 2": Layer(256, 128, 2, 28, stride=2, transposed=True, batch=64),
    "transposed 4": Layer(256, 128, 4, 28, stride=2, transposed=True, batch=64),
    "1d": Layer(256, 256, 3, 2048, rank=1, batch=64),
    "1d depthwise": _depthwise(256, 31, 2048, rank=1, batch=32),
    "3d": Layer(64, 64, 3, 32, rank=3, batch=16),
    "3d stem": Layer(3, 64, 3, 64, stride=2, rank=3, batch=16),
    "3d depthwise": _depthwise(64, 3, 24, rank=3, batch=16),
    "3d transposed": Layer(128, 64, 2, 16, stride=2, transposed=True, rank=3, batch=16),
}


def model_layers() -> dict[str, Layer]:
    """Each distinct convolution of torchvision's ResNet-50, MobileNetV2 and EfficientNet-B0."""
    from torchvision.models import efficientnet_b0, mobilenet_v2, resnet50

    layers = {}

    def record(conv: Any, inputs: tuple[Tensor, ...]) -> None:
        kernel, stride, size = conv.kernel_size[0], conv.stride[0], inputs[0].shape[-1]
        channels = f"c{conv.in_channels}-{conv.out_channels}" if conv.groups == 1 else f"dw{conv.groups}"
        name = f"{kernel}x{kernel} s{stride} {channels} @{size}"
        layers[name] = Layer(conv.in_channels, conv.out_channels, kernel, size, stride, conv.groups)

    with torch.device("meta"):
        for build in (resnet50, mobilenet_v2, efficientnet_b0):
            model = build().eval()
            for module in model.modules():
                if isinstance(module, nn.Conv2d):
                    module.register_forward_pre_hook(record)
            model(torch.empty(1, 3, 224, 224))
    return layers
