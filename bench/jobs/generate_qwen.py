"""Samples from a Qwen3 with `generate`, on a batch of left-padded prompts."""

import copy
import functools
from typing import Any

import torch

from bench.harness.variants import Variant
from bench.jobs.common import Step, low_precision


def build(variant: Variant, device: torch.device, small: bool) -> Step:
    from transformers import AutoModelForCausalLM, Qwen3Config, StaticCache

    layers, width, vocabulary = (2, 64, 512) if small else (14, 1024, 151936)
    batch, length, new_tokens = (2, 16, 4) if small else (16, 512, 6)
    config = Qwen3Config(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=3 * width,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=width // 8,
        vocab_size=vocabulary,
        tie_word_embeddings=True,
    )
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=low_precision(device)).eval()
    prompts = torch.randint(1, vocabulary, (batch, length), device=device)
    padding = torch.randint(length // 2, (batch, 1))
    generate = functools.partial(
        model.generate,
        input_ids=prompts,
        attention_mask=(torch.arange(length) >= padding).long().to(device),
        min_new_tokens=new_tokens,
        max_new_tokens=new_tokens,
        do_sample=True,
        temperature=0.7,
        top_p=0.9,
        repetition_penalty=1.1,
        pad_token_id=0,
        eos_token_id=2,
    )

    cache = None
    if variant.captures_graphs:
        # A graph needs fixed sizes and addresses. The cache is allocated by its first use, which must
        # not be compiled. `generate` would compile by itself, and leave out the pass over the prompts.
        cache = StaticCache(config=config, max_cache_len=length + new_tokens)
        generate = functools.partial(generate, past_key_values=cache, disable_compile=True)
        with torch.random.fork_rng():
            generate()
    if variant.compiles_up_front:
        _adapt_forward(model, variant)

    def step() -> torch.Tensor:
        if cache is not None:
            cache.reset()
        return generate()[:, length:].cpu()

    return step


def _adapt_forward(model: Any, variant: Variant) -> None:
    """`generate` would bypass a compiled module, and chooses its arguments by `forward`'s signature."""
    program = variant.adapt(copy.copy(model))

    @functools.wraps(model.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return program(*args, **kwargs)

    model.forward = forward
