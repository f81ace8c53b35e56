"""The models by name, and the suites they form."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from bench.models import untuned, workloads

MODES = ("train", "infer")
SMALL_BATCH = 2


@dataclass(frozen=True)
class Model:
    build: Callable[[int, bool], workloads.Workload]  # From the batch size, and whether to be small.
    batch: int
    has_convolutions: bool = False
    modes: tuple[str, ...] = MODES

    def batch_size(self, small: bool) -> int:
        return min(self.batch, SMALL_BATCH) if small else self.batch


def _torchvision(name: str, batch: int = 64, modes: tuple[str, ...] = MODES) -> Model:
    return Model(partial(workloads.torchvision_classifier, name), batch, True, modes)


def _timm(name: str, batch: int = 64) -> Model:
    return Model(partial(workloads.timm_classifier, name), batch, True)


SUITES: dict[str, dict[str, Model]] = {
    "main": {
        "resnet50": _torchvision("resnet50", 128),
        "mobilenet_v2": _torchvision("mobilenet_v2", 128),
        "efficientnet_b0": _timm("efficientnet_b0", 128),
        "densenet121": _torchvision("densenet121"),
        "convnext_base": _timm("convnext_base"),
        "vit_b_16": _torchvision("vit_b_16"),
        "gpt2": Model(workloads.gpt2, 8),
        "llama": Model(workloads.llama, 8),
    },
    "convnets": {
        "resnet18": _torchvision("resnet18", 128),
        "resnext50_32x4d": _torchvision("resnext50_32x4d"),
        "vgg16": _torchvision("vgg16"),
        "squeezenet1_1": _torchvision("squeezenet1_1", 128),
        "shufflenet_v2_x1_0": _torchvision("shufflenet_v2_x1_0", 128),
        "mobilenet_v3_large": _torchvision("mobilenet_v3_large", 128),
        "regnet_y_1_6gf": _torchvision("regnet_y_1_6gf"),
        "inception_v3": _timm("inception_v3"),
        "resnest50d": _timm("resnest50d"),
        "resnet50_gn": _timm("resnet50_gn"),
        "ghostnet_100": _timm("ghostnet_100", 128),
        "convnextv2_tiny": _timm("convnextv2_tiny"),
    },
    # More kinds of architecture than the main suite has. Three of them belong to other suites too.
    "wider": {
        "regnet_y_3_2gf": _torchvision("regnet_y_3_2gf"),
        "resnet50_gn": _timm("resnet50_gn"),
        "cspdarknet53": _timm("cspdarknet53"),
        "mobilevit_s": _timm("mobilevit_s"),
        "swin_t": _torchvision("swin_t"),
        "t5_gated": Model(workloads.t5_gated, 8),
    },
    # Chosen once the product was built. What they showed is fixed only in general form.
    "untuned": {
        "efficientnet_v2_s": _torchvision("efficientnet_v2_s", 32),
        "nfnet_l0": _timm("nfnet_l0"),
        "maxvit_tiny_tf_224": _timm("maxvit_tiny_tf_224"),
        "eva02_small_patch14_224": _timm("eva02_small_patch14_224", 128),
        "segformer": Model(untuned.segformer, 8, has_convolutions=True),
        "whisper": Model(untuned.whisper, 16),
        "wav2vec2": Model(untuned.wav2vec2, 32),
        "clip": Model(untuned.clip, 128),
        "deberta": Model(untuned.deberta, 8),
        "gemma3": Model(untuned.gemma3, 4),
    },
    # Work that waits on the host, where our own overhead shows most.
    "overhead": {
        "mlp": Model(workloads.mlp, 32),
        "deep_mlp": Model(workloads.deep_mlp, 8),
        "lstm": Model(workloads.lstm, 32),
        "gpt2_generation": Model(workloads.gpt2_generation, 1, modes=("infer",)),
        "resnet50_batch1": _torchvision("resnet50", 1, modes=("infer",)),
        "vit_b_16_batch1": _torchvision("vit_b_16", 1, modes=("infer",)),
    },
    # Sized for a few CPU cores.
    "cpu": {
        "resnet50": _torchvision("resnet50", 8),
        "efficientnet_b0": _timm("efficientnet_b0", 8),
        "convnextv2_atto": _timm("convnextv2_atto", 8),
        **{
            f"narrow_{family}": Model(partial(workloads.narrow_language_model, family), 4)
            for family in ("gpt2", "llama", "bert")
        },
    },
    # Keep these out of tuning: they show whether the rules carry over to other models.
    "holdout": {
        "swin_t": _torchvision("swin_t"),
        "mobilevit_s": _timm("mobilevit_s"),
        "deeplabv3_resnet50": Model(workloads.deeplab, 8, has_convolutions=True),
        "bert": Model(workloads.bert, 16),
        "t5": Model(workloads.t5, 16),
    },
}

# A model in several suites has the batch size of the first.
_NAMED = {name: model for suite in reversed(SUITES.values()) for name, model in suite.items()}
_LIBRARIES: dict[str, Callable[[str], Model]] = {"torchvision": _torchvision, "timm": _timm}


def find_model(name: str) -> Model:
    if name in _NAMED:
        return _NAMED[name]
    library, _, architecture = name.partition(":")
    if library not in _LIBRARIES or not architecture:
        raise ValueError(f"expected torchvision:NAME, timm:NAME or one of {', '.join(_NAMED)}, got {name!r}")
    return _LIBRARIES[library](architecture)


def choose_models(
    parser: argparse.ArgumentParser, names: Sequence[str] | None, suites: Sequence[str]
) -> dict[str, Model]:
    """The models that a command line names, or else those of its suites."""
    if not names:
        return {name: model for suite in suites for name, model in SUITES[suite].items()}
    try:
        return {name: find_model(name) for name in names}
    except ValueError as error:
        parser.error(f"argument --models: {error}")
