"""Small networks and batches. Tests share their shapes, and so their compiled kernels."""

import pytest
import torch
from torch import nn

CHANNELS = 16
CLASSES = 4


def images(device="cpu", *, batch=2, size=8, **options):
    return torch.randn(batch, CHANNELS, size, size, device=device, **options)


def labels(device="cpu", *, batch=2):
    return torch.arange(batch, device=device) % CLASSES


def conv(device="cpu", **options):
    return nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, device=device, **options)


def eval_norm(device="cpu", *, channels=CHANNELS, kind=nn.BatchNorm2d):
    """An eval-mode batch norm that is far from the identity."""
    norm = kind(channels, device=device)
    with torch.no_grad():
        norm.running_mean.normal_(0.0, 0.5)
        norm.running_var.uniform_(0.5, 2.0)
        norm.weight.uniform_(0.5, 1.5)
        norm.bias.normal_(0.0, 0.5)
    return norm.eval()


def conv_and_norm(device="cpu"):
    return nn.Sequential(conv(device), eval_norm(device)).eval()


def classifier(device="cpu"):
    """Its activation is smooth, so that a last-bit difference cannot flip a gradient."""
    return nn.Sequential(
        conv(device, bias=False),
        nn.BatchNorm2d(CHANNELS, device=device),
        nn.SiLU(),
        conv(device),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(CHANNELS, CLASSES, device=device),
    )


def loss_of(model, device="cpu"):
    """The loss on a new random batch."""
    return nn.functional.cross_entropy(model(images(device)), labels(device))


def pretrained_resnet18():
    """Skips the test on a machine that cannot reach the model hub."""
    timm = pytest.importorskip("timm")
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except hub.errors.LocalEntryNotFoundError:
        pytest.skip("the model hub is out of reach")
    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval()


def photographs(size=224):
    """Scikit-learn's temple and flower, normalised for ImageNet."""
    datasets = pytest.importorskip("sklearn.datasets")
    pixels = torch.stack([torch.tensor(image) for image in datasets.load_sample_images().images])
    square = pixels[:, :, 106:533].permute(0, 3, 1, 2) / 255
    scaled = nn.functional.interpolate(square, size, mode="bilinear", antialias=True).contiguous()
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    return (scaled - mean) / deviation
