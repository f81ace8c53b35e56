"""Trains a ResNet-50 that is already tuned by hand, under DDP."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.harness.variants import Variant
from bench.jobs.common import Step, autocast, join_group_of_one


def build(variant: Variant, device: torch.device, small: bool) -> Step:
    from torchvision import models

    join_group_of_one(device)
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.backends.cudnn.benchmark = True
    resnet = models.ResNet(models.resnet.Bottleneck, [1, 1, 1, 1]) if small else models.resnet50()
    model = nn.parallel.DistributedDataParallel(resnet.to(device, memory_format=torch.channels_last))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, weight_decay=1e-4)
    program = variant.adapt(model)

    batch, size = (4, 64) if small else (128, 224)
    pixels = torch.randint(256, (batch, 3, size, size), dtype=torch.uint8)
    labels = torch.randint(1000, (batch,), device=device)
    batches = _prefetch(pixels.pin_memory(), device) if on_gpu else None

    def step() -> Tensor:
        images = _load(pixels, device) if batches is None else next(batches)
        optimizer.zero_grad()
        with autocast(device):
            loss = F.cross_entropy(program(images), labels, label_smoothing=0.1)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def _load(pixels: Tensor, device: torch.device) -> Tensor:
    images = pixels.to(device, non_blocking=True).float().sub_(128).div_(64)
    return images.contiguous(memory_format=torch.channels_last)


def _prefetch(pixels: Tensor, device: torch.device) -> Iterator[Tensor]:
    """Yields each batch once the next has started to load on a side stream."""
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        upcoming = _load(pixels, device)
    while True:
        torch.cuda.current_stream().wait_stream(side)
        images = upcoming
        images.record_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            upcoming = _load(pixels, device)
        yield images
