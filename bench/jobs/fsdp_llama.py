"""Trains a 200M Llama under FSDP2."""

import torch
from torch import nn

from bench.harness.variants import Variant
from bench.jobs.common import Step, join_group_of_one, low_precision


def build(variant: Variant, device: torch.device, small: bool) -> Step:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from transformers import LlamaConfig, LlamaForCausalLM

    join_group_of_one(device)
    layers, width, mlp_width, heads = (2, 64, 176, 2) if small else (12, 1024, 2816, 16)
    vocabulary, batch, length = (512, 2, 32) if small else (32000, 16, 1024)
    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=mlp_width,
        num_attention_heads=heads,
        vocab_size=vocabulary,
        use_cache=False,
    )
    model = LlamaForCausalLM(config).to(device)
    # FSDP's hooks would break a graph of the whole model, so what runs between them is compiled.
    for module in (*model.model.layers, model.model.norm):
        module.forward = variant.adapt(module.forward)
    model.loss_function = variant.adapt(model.loss_function)
    mesh = init_device_mesh(device.type, (1,))
    policy = MixedPrecisionPolicy(param_dtype=low_precision(device), reduce_dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    tokens = torch.randint(vocabulary, (batch, length), device=device)

    def step() -> torch.Tensor:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step
