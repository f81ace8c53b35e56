"""Training jobs whose sizes change on every step. Tensors are made on the default device."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bench.models import workloads
from bench.models.workloads import Workload

Batches = Iterator[tuple[Any, ...]]

COCO_CLASSES = 91


@dataclass(frozen=True)
class Job:
    build: Callable[[bool], Workload]  # From whether to be small.
    batches: Callable[[random.Random, bool], Batches]


def _mask_rcnn(small: bool) -> Workload:
    from torchvision.models.detection import maskrcnn_resnet50_fpn

    reduced = {"min_size": 64, "max_size": 96, "box_batch_size_per_image": 8}
    model = maskrcnn_resnet50_fpn(weights_backbone=None, **(reduced if small else {}))
    return Workload(model, (), _detect)


def _detect(model: Any, with_loss: bool, images: list[Tensor], targets: list[Any]) -> tuple[Tensor, Tensor]:
    loss: Any = sum(model(images, targets).values())
    return loss, loss


def _scenes(generator: random.Random, small: bool) -> Batches:
    """Pairs of images with COCO's range of sizes, and about its number of objects."""
    while True:
        images, targets = [], []
        for _ in range(2):
            height, width = generator.randint(360, 640), 640
            images.append(torch.rand(3, height, width))
            targets.append(_objects(generator.randint(1, 2 if small else 14), height, width))
        yield images, targets


def _objects(count: int, height: int, width: int) -> dict[str, Tensor]:
    def spans(length: int) -> tuple[Tensor, Tensor, Tensor]:
        start = torch.rand(count, 1) * length / 2
        end = start + (0.1 + 0.4 * torch.rand(count, 1)) * length
        return start, end, (torch.arange(length) >= start) & (torch.arange(length) < end)

    (top, bottom, rows), (left, right, columns) = spans(height), spans(width)
    return {
        "boxes": torch.cat([left, top, right, bottom], dim=1),
        "labels": torch.randint(1, COCO_CLASSES, (count,)),
        "masks": (rows[:, :, None] & columns[:, None, :]).to(torch.uint8),
    }


def _multi_scale_images(generator: random.Random, small: bool) -> Batches:
    """Sides in steps of 32, as in multi-scale training, so that sizes recur."""
    batch, sides = (2, range(64, 97, 32)) if small else (64, range(160, 321, 32))
    while True:
        yield workloads.labelled_images(batch, generator.choice(sides), generator.choice(sides))


def _distinct_images(generator: random.Random, small: bool) -> Batches:
    batch, sides = (2, range(40, 80)) if small else (16, range(128, 320))
    sizes = [(height, width) for height in sides for width in sides]
    for height, width in generator.sample(sizes, len(sizes)):
        yield workloads.labelled_images(batch, height, width)


def _distinct_sequences(generator: random.Random, small: bool) -> Batches:
    batch, lengths = (2, range(8, 256)) if small else (8, range(64, 1024))
    for length in generator.sample(lengths, len(lengths)):
        yield (torch.randint(1000, (batch, length)),)


# Timed from the first step, under each variant.
RACES = {
    "mask_rcnn": Job(_mask_rcnn, _scenes),
    "multi_scale": Job(
        lambda small: workloads.torchvision_classifier("resnet50", 1, small), _multi_scale_images
    ),
}

# No size comes twice. Only eagerlayout runs these, to count what it compiles.
SWEEPS = {
    "image_sizes": Job(
        lambda small: workloads.torchvision_classifier("resnet18", 1, small), _distinct_images
    ),
    "sequence_lengths": Job(lambda small: workloads.llama(1, small), _distinct_sequences),
}
