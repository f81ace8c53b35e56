"""Conv nets of every kind, each with the smallest input that it takes."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn


class Architecture(NamedTuple):
    build: Callable[[], nn.Module]
    shape: tuple = (2, 3, 64, 64)


class UNet(nn.Module):
    """As in diffusion models: group norm, SiLU, an added embedding, dropout and joined skip connections."""

    def __init__(self):
        super().__init__()

        def block(inputs, outputs):
            layers = [
                nn.GroupNorm(4, inputs),
                nn.SiLU(),
                nn.Dropout(0.1),
                nn.Conv2d(inputs, outputs, 3, padding=1),
            ]
            return nn.Sequential(*layers)

        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.embedding = nn.Parameter(torch.randn(8, 1, 1))
        self.down = nn.ModuleList(nn.Sequential(block(c, 2 * c), nn.AvgPool2d(2)) for c in (8, 16))
        self.middle = block(32, 32)
        self.up = nn.ModuleList(block(3 * c, c) for c in (16, 8))
        self.head = nn.ConvTranspose2d(8, 3, 2, stride=2)

    def forward(self, x):
        x, skips = self.stem(x) + self.embedding, []
        for layer in self.down:
            skips.append(x)
            x = layer(x)
        x = x + self.middle(x)
        for layer in self.up:
            x = layer(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.head(x)


class Detector(nn.Module):
    """A detector's losses, for fixed boxes."""

    def __init__(self, name, **options):
        super().__init__()
        self.model = _torchvision(name, weights_backbone=None, **options)

    def forward(self, images):
        boxes = images.new_tensor([[4, 6, 40, 50], [20, 10, 60, 44]])
        target = {"boxes": boxes, "labels": torch.tensor([1, 2], device=images.device)}
        return self.model(list(images), [target] * len(images))


def _torchvision(name, **options):
    return pytest.importorskip("torchvision").models.get_model(name, num_classes=5, **options)


def _timm(name):
    return pytest.importorskip("timm").create_model(name, num_classes=5)


_TORCHVISION = """
    resnet18 resnet50 resnext50_32x4d densenet121 mobilenet_v2 mobilenet_v3_small mnasnet0_5 efficientnet_b0
    efficientnet_v2_s regnet_y_400mf shufflenet_v2_x0_5 squeezenet1_1 convnext_tiny
"""
_TIMM = """
    resnet10t seresnet18 ecaresnet26t res2net50_26w_4s resnetv2_50 resnetblur18
    nf_resnet26 dla34 cspresnet50 ghostnet_050 repvgg_a0 mixnet_s tf_efficientnet_lite0 lcnet_050
    ese_vovnet19b_dw hrnet_w18_small legacy_xception convnextv2_atto inception_next_atto poolformer_s12
    mobilevit_xxs
"""
# These normalise globally pooled features. With two values to a channel, rounding decides their gradients.
_TIMM_WITH_POOLED_NORMS = "resnest14d skresnet18 rexnet_100"

ARCHITECTURES = {
    **{name: Architecture(partial(_torchvision, name)) for name in _TORCHVISION.split()},
    **{name: Architecture(partial(_timm, name)) for name in _TIMM.split()},
    **{name: Architecture(partial(_timm, name), (16, 3, 64, 64)) for name in _TIMM_WITH_POOLED_NORMS.split()},
    # At batch 2, one ReLU that flips in its last stage moves the gradients by 6%.
    "regnet_x_400mf": Architecture(partial(_torchvision, "regnet_x_400mf"), (16, 3, 64, 64)),
    "googlenet": Architecture(partial(_torchvision, "googlenet", init_weights=False, aux_logits=False)),
    "lraspp": Architecture(partial(_torchvision, "lraspp_mobilenet_v3_large", weights_backbone=None)),
    "unet": Architecture(UNet, (2, 3, 32, 32)),
    "r3d_18": Architecture(partial(_torchvision, "r3d_18"), (2, 3, 4, 32, 32)),
    "retinanet": Architecture(partial(Detector, "retinanet_resnet50_fpn_v2", min_size=64, max_size=64)),
}
