"""Models with random weights and stock configurations, each with a batch of random inputs.

Tensors are made on the default device. Libraries are imported on use, since each takes seconds.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

SMALL_IMAGE_SIZE = 96
SMALL_SEQUENCE_LENGTH = 32

# Takes the model, whether a loss is wanted, and the inputs. Returns the output and the loss.
Forward = Callable[..., tuple[Tensor, Tensor | None]]


@dataclass
class Workload:
    model: nn.Module
    inputs: tuple[Any, ...]
    forward: Forward


def torchvision_classifier(name: str, batch: int, small: bool) -> Workload:
    from torchvision import models

    model = models.get_model(name)
    size = models.get_model_weights(name)["DEFAULT"].transforms().crop_size[0]
    size = getattr(model, "image_size", SMALL_IMAGE_SIZE if small else size)
    return Workload(model, labelled_images(batch, size, size), _classify)


def timm_classifier(name: str, batch: int, small: bool) -> Workload:
    import timm

    model: Any = timm.create_model(name)
    _, height, width = model.pretrained_cfg["input_size"]
    if small and not model.pretrained_cfg.get("fixed_input_size"):
        height = width = SMALL_IMAGE_SIZE
    # Some architectures come without a head; their features then stand in for logits.
    return Workload(model, labelled_images(batch, height, width, model.num_classes or 2), _classify)


def labelled_images(batch: int, height: int, width: int, classes: int = 1000) -> tuple[Tensor, Tensor]:
    return torch.randn(batch, 3, height, width), torch.randint(classes, (batch,))


def deeplab(batch: int, small: bool) -> Workload:
    from torchvision.models.segmentation import deeplabv3_resnet50

    size = SMALL_IMAGE_SIZE if small else 520
    inputs = torch.randn(batch, 3, size, size), torch.randint(21, (batch, size, size))
    return Workload(deeplabv3_resnet50(weights_backbone=None), inputs, _classify)


def mlp(batch: int, small: bool) -> Workload:
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    return Workload(model, (torch.randn(batch, 64), torch.randint(10, (batch,))), _classify)


def deep_mlp(batch: int, small: bool) -> Workload:
    model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(32, 32), nn.Tanh())))
    return Workload(model, (torch.randn(batch, 32), torch.randint(32, (batch,))), _classify)


class _SequenceClassifier(nn.Module):
    def __init__(self, vocabulary: int, width: int, classes: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True)
        self.head = nn.Linear(width, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        states, _ = self.lstm(self.embedding(tokens))
        return self.head(states[:, -1])


def lstm(batch: int, small: bool) -> Workload:
    inputs = torch.randint(1000, (batch, 8 if small else 64)), torch.randint(10, (batch,))
    return Workload(_SequenceClassifier(1000, 256, 10), inputs, _classify)


def _classify(model: Any, with_loss: bool, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | None]:
    logits = model(inputs)
    if isinstance(logits, dict):  # Segmentation.
        logits = logits["out"]
    elif isinstance(logits, tuple):  # Auxiliary heads follow the main one.
        logits = logits[0]
    return logits, F.cross_entropy(logits, labels) if with_loss else None


def gpt2(batch: int, small: bool) -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(**({"n_layer": 2, "n_embd": 64, "n_head": 2} if small else {}))
    return language_workload(GPT2LMHeadModel(config), batch, 1024, small)


def llama(batch: int, small: bool) -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    layers, width, mlp_width, heads = (2, 64, 176, 2) if small else (12, 1024, 2816, 16)
    config = LlamaConfig(
        num_hidden_layers=layers, hidden_size=width, intermediate_size=mlp_width, num_attention_heads=heads
    )
    return language_workload(LlamaForCausalLM(config), batch, 1024, small)


def bert(batch: int, small: bool) -> Workload:
    from transformers import BertConfig, BertForMaskedLM

    config = BertConfig(**({"num_hidden_layers": 2, "hidden_size": 96} if small else {}))
    return language_workload(BertForMaskedLM(config), batch, 512, small)


def narrow_language_model(family: str, batch: int, small: bool) -> Workload:
    """Four layers, 256 wide, on 128 tokens. A small vocabulary keeps the last matmul from being all of it."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

    layers, width = (1, 64) if small else (4, 256)
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 4 * width}
    head: Any = AutoModelForMaskedLM if family == "bert" else AutoModelForCausalLM
    model = head.from_config(
        AutoConfig.for_model(
            family, num_attention_heads=4, vocab_size=4096, bos_token_id=0, eos_token_id=0, **sizes
        )
    )
    return language_workload(model, batch, 128, small)


def t5(batch: int, small: bool) -> Workload:
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(**({"num_layers": 2, "d_model": 64} if small else {}))
    return language_workload(T5ForConditionalGeneration(config), batch, 512, small, _translate)


def t5_gated(batch: int, small: bool) -> Workload:
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"num_layers": 2, "d_model": 64} if small else {}
    config = T5Config(feed_forward_proj="gated-gelu", decoder_start_token_id=0, **sizes)
    return language_workload(T5ForConditionalGeneration(config), batch, 1024, small, _score_translation)


def gpt2_generation(batch: int, small: bool) -> Workload:
    workload = gpt2(batch, small)
    (tokens,) = workload.inputs
    return Workload(workload.model, (tokens[:, :16].contiguous(), 4 if small else 16), _generate)


def _predict_tokens(model: Any, with_loss: bool, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
    result = model(input_ids=tokens, labels=tokens if with_loss else None, use_cache=False)
    return result.logits, result.loss


def _translate(model: Any, with_loss: bool, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
    labels = tokens if with_loss else None
    result = model(input_ids=tokens, decoder_input_ids=tokens, labels=labels, use_cache=False)
    return result.logits, result.loss


def _score_translation(model: Any, with_loss: bool, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
    """The decoder's inputs come from the labels, so inference computes the loss too."""
    result = model(input_ids=tokens, labels=tokens, use_cache=False)
    return result.logits, result.loss


def _generate(model: Any, with_loss: bool, tokens: Tensor, new_tokens: int) -> tuple[Tensor, None]:
    """Greedy decoding with a key-value cache. `model.generate` would bypass a compiled module."""
    cache = None
    for _ in range(new_tokens):
        result = model(input_ids=tokens, past_key_values=cache, use_cache=True)
        cache = result.past_key_values
        tokens = result.logits[:, -1:].argmax(-1)
        tokens.tolist()  # As a server does, to stream each token and to stop at the last.
    return result.logits, None


def language_workload(
    model: Any, batch: int, length: int, small: bool, forward: Forward = _predict_tokens
) -> Workload:
    tokens = torch.randint(model.config.vocab_size, (batch, SMALL_SEQUENCE_LENGTH if small else length))
    return Workload(model, (tokens,), forward)
