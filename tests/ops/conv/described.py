"""Convolutions as the strategy rules see them, which need no GPU."""

import torch

from eagerlayout.ops.conv import strategy


def cudnn_convolution(**changes):
    fields = dict.fromkeys(["dilated", "transposed", "eager_channels_last", "input_hidden"], 0)
    fields |= dict.fromkeys(["on_gpu", "groups", "stride", "trains", "cudnn_enabled", "tf32"], 1)
    fields |= {"dtype": torch.bfloat16, "dims": 2, "in_channels": 192, "out_channels": 192, "taps": 9}
    return strategy.Convolution(**fields | {"backend": "Cudnn", "elements": 1 << 22} | changes)
