"""Serves sentence embeddings from a small BERT, for batches of changing length."""

import torch
from torch import Tensor
from torch.nn import functional as F

from bench.harness.variants import Variant
from bench.jobs.common import Step, low_precision


def build(variant: Variant, device: torch.device, small: bool) -> Step:
    from transformers import BertConfig, BertModel

    layers, width, batch, lengths = (1, 96, 8, (23, 32)) if small else (6, 384, 128, (37, 64, 101, 190))
    config = BertConfig(num_hidden_layers=layers, hidden_size=width, intermediate_size=4 * width)
    program = variant.adapt(BertModel(config).to(device, low_precision(device)).eval())
    requests = []
    for length in lengths:
        words = torch.randint(length // 2, length + 1, (batch, 1))
        requests.append(
            (torch.randint(config.vocab_size, (batch, length)), (torch.arange(length) < words).long())
        )

    @torch.inference_mode()
    def step() -> Tensor:
        answers = []
        for request in requests:
            tokens, mask = (each.to(device) for each in request)
            states = program(input_ids=tokens, attention_mask=mask).last_hidden_state
            pooled = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
            answers.append(F.normalize(pooled.float()).cpu())
        return torch.cat(answers)

    return step
