"""Public models of speech, segmentation, retrieval and language, as transformers defines them."""

from typing import Any

import torch
from torch import Tensor

from bench.models.workloads import SMALL_IMAGE_SIZE, Workload, language_workload


def segformer(batch: int, small: bool) -> Workload:
    """SegFormer-B1 on ADE20K's 150 classes."""
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    sizes: dict[str, Any] = {"depths": [1] * 4} if small else {"hidden_sizes": [64, 128, 320, 512]}
    model = SegformerForSemanticSegmentation(SegformerConfig(num_labels=150, **sizes))
    side = SMALL_IMAGE_SIZE if small else 512
    inputs = torch.randn(batch, 3, side, side), torch.randint(150, (batch, side, side))
    return Workload(model, inputs, _with_labels)


def whisper(batch: int, small: bool) -> Workload:
    """Whisper-base on 30 seconds of speech and 128 tokens."""
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    layers, width, heads, frames, tokens = (1, 64, 2, 100, 8) if small else (6, 512, 8, 3000, 128)
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    both: dict[str, Any] = {f"{part}_{k}": v for part in ("encoder", "decoder") for k, v in sizes.items()}
    config = WhisperConfig(d_model=width, max_source_positions=frames // 2, **both)
    inputs = torch.randn(batch, config.num_mel_bins, frames), torch.randint(50000, (batch, tokens))
    return Workload(WhisperForConditionalGeneration(config), inputs, _transcribe)


def wav2vec2(batch: int, small: bool) -> Workload:
    """wav2vec 2.0 base, classifying 5 seconds of sound. Its masks and dropped layers would vary the work."""
    from transformers import Wav2Vec2Config, Wav2Vec2ForSequenceClassification

    sizes: dict[str, Any] = {"num_hidden_layers": 1, "conv_dim": [32] * 7} if small else {}
    config = Wav2Vec2Config(num_labels=35, layerdrop=0.0, apply_spec_augment=False, **sizes)
    inputs = torch.randn(batch, 4000 if small else 80000), torch.randint(35, (batch,))
    return Workload(Wav2Vec2ForSequenceClassification(config), inputs, _with_labels)


def clip(batch: int, small: bool) -> Workload:
    """CLIP ViT-B/32, with both towers and the contrastive loss."""
    from transformers import CLIPConfig, CLIPModel

    sizes = {"num_hidden_layers": 1} if small else {}
    model = CLIPModel(CLIPConfig(text_config=sizes, vision_config=sizes))
    return Workload(model, (torch.randn(batch, 3, 224, 224), torch.randint(49408, (batch, 77))), _match)


def deberta(batch: int, small: bool) -> Workload:
    """DeBERTa-v3 base, whose attention gathers relative positions."""
    from transformers import DebertaV2Config, DebertaV2ForSequenceClassification

    layers, width, heads, length = (1, 64, 2, 32) if small else (12, 768, 12, 512)
    config: dict[str, Any] = {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "pooler_hidden_size": width,
        "intermediate_size": 4 * width,
        "num_attention_heads": heads,
        "relative_attention": True,
        "position_buckets": 256,
        "pos_att_type": ["p2c", "c2p"],
        "position_biased_input": False,
        "norm_rel_ebd": "layer_norm",
        "share_att_key": True,
    }
    model = DebertaV2ForSequenceClassification(DebertaV2Config(**config))
    inputs = torch.randint(model.config.vocab_size, (batch, length)), torch.randint(2, (batch,))
    return Workload(model, inputs, _with_labels)


def gemma3(batch: int, small: bool) -> Workload:
    """Gemma 3 270M, with sliding windows, normalised queries and keys, and 262,144 tokens."""
    from transformers import Gemma3ForCausalLM, Gemma3TextConfig

    layers, width, mlp_width, vocabulary = (2, 64, 128, 512) if small else (18, 640, 2048, 262144)
    config = Gemma3TextConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=mlp_width,
        num_attention_heads=4,
        num_key_value_heads=1,
        sliding_window=512,
        vocab_size=vocabulary,
    )
    return language_workload(Gemma3ForCausalLM(config), batch, 1024, small)


def _with_labels(model: Any, with_loss: bool, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | None]:
    result = model(inputs, labels=labels if with_loss else None)
    return result.logits, result.loss


def _transcribe(model: Any, with_loss: bool, speech: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
    result = model(speech, labels=tokens, use_cache=False)
    return result.logits, result.loss


def _match(model: Any, with_loss: bool, images: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
    result = model(pixel_values=images, input_ids=tokens, return_loss=with_loss)
    return result.logits_per_image, result.loss
