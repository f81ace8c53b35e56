"""Trains a 3D UNet in the manner of MONAI's to segment volumes."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.harness.variants import Variant
from bench.jobs.common import Step, autocast

BATCH = 2
DICE_SMOOTHING = 1e-5


class _UNet(nn.Module):
    def __init__(self, widths: Sequence[int], classes: int) -> None:
        super().__init__()
        levels = list(itertools.pairwise(widths))
        self.stem = _block(1, widths[0])
        self.downs = nn.ModuleList(_block(narrow, wide, stride=2) for narrow, wide in levels)
        self.ups = nn.ModuleList(nn.ConvTranspose3d(wide, narrow, 2, 2) for narrow, wide in reversed(levels))
        self.merges = nn.ModuleList(_block(2 * narrow, narrow) for narrow, _ in reversed(levels))
        self.head = nn.Conv3d(widths[0], classes, 1)

    def forward(self, volumes: Tensor) -> Tensor:
        features, skips = self.stem(volumes), []
        for down in self.downs:
            skips.append(features)
            features = down(features)
        for up, merge, skip in zip(self.ups, self.merges, reversed(skips), strict=True):
            features = merge(torch.cat([skip, up(features)], 1))
        return self.head(features)


def _block(in_channels: int, width: int, stride: int = 1) -> nn.Module:
    layers: list[nn.Module] = []
    for conv in (nn.Conv3d(in_channels, width, 3, stride, 1), nn.Conv3d(width, width, 3, 1, 1)):
        layers += [conv, nn.InstanceNorm3d(width), nn.Dropout(0.1), nn.PReLU()]
    return nn.Sequential(*layers)


def _dice_and_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    space = (2, 3, 4)
    predicted = logits.softmax(1)
    expected = torch.zeros_like(predicted).scatter_(1, labels, 1)
    overlap = 2 * (predicted * expected).sum(space) + DICE_SMOOTHING
    total = predicted.sum(space) + expected.sum(space) + DICE_SMOOTHING
    return (1 - overlap / total).mean() + F.cross_entropy(logits, labels[:, 0])


def build(variant: Variant, device: torch.device, small: bool) -> Step:
    widths, size, classes = ((8, 16, 32), 16, 4) if small else ((32, 64, 128, 256), 96, 14)
    model = _UNet(widths, classes).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    program, criterion = variant.adapt(model), variant.adapt(_dice_and_cross_entropy)

    volumes = torch.randn(BATCH, 1, size, size, size, device=device)
    labels = torch.randint(classes, volumes.shape, device=device)

    def step() -> Tensor:
        optimizer.zero_grad()
        with autocast(device):
            loss = criterion(program(volumes), labels)
        loss.backward()
        optimizer.step()
        loss.item()  # Logging waits for the GPU.
        return loss.detach()

    return step
