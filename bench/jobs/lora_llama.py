"""Fine-tunes a 1B Llama with LoRA, as the transformers Trainer would."""

import torch
from torch import nn

from bench.harness.variants import Variant
from bench.jobs.common import Step, autocast, low_precision

IGNORED_LABEL = -100


def build(variant: Variant, device: torch.device, small: bool) -> Step:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, LlamaConfig, get_cosine_schedule_with_warmup

    layers, width, heads, vocabulary = (2, 128, 4, 512) if small else (16, 2048, 32, 32000)
    batch, length = (2, 32) if small else (4, 768)
    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        vocab_size=vocabulary,
        use_cache=False,
    )
    with device:
        base = AutoModelForCausalLM.from_config(config, dtype=low_precision(device))
    base.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    # peft freezes the base, and keeps the adapters in float32.
    lora = LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", r=16, lora_alpha=32, lora_dropout=0.05
    )
    model = get_peft_model(base, lora).to(device).train()
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(adapters, lr=2e-4, fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, num_warmup_steps=2, num_training_steps=1000)
    if variant.compiles_up_front:
        # transformers sets a context variable inside each checkpoint, which would leave every layer eager.
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
        # So would the hooks that make the embeddings require a gradient, which only a reentrant
        # checkpoint needs.
        base.get_input_embeddings()._forward_hooks.clear()
    program = variant.adapt(model)

    tokens = torch.randint(vocabulary, (batch, length), device=device)
    lengths = torch.randint(length // 2, length, (batch, 1))
    mask = (torch.arange(length) < lengths).long().to(device)
    labels = tokens.masked_fill(mask == 0, IGNORED_LABEL)

    def step() -> torch.Tensor:
        with autocast(device):
            loss = program(input_ids=tokens, attention_mask=mask, labels=labels).loss
        loss.backward()
        gradient_norm = nn.utils.clip_grad_norm_(adapters, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        loss.item()  # Logging waits for the GPU.
        gradient_norm.item()
        return loss.detach()

    return step
