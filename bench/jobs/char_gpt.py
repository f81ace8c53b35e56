"""Trains a small, hand-written GPT on characters, in float16 with a gradient scaler."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.harness.variants import Variant
from bench.jobs.common import Step

ALPHABET = 65
DROPOUT = 0.2
MICRO_BATCHES = 2


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Sequential(nn.Linear(width, width), nn.Dropout(DROPOUT))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(DROPOUT),
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.project(x).chunk(3, 2)
        )
        attended = F.scaled_dot_product_attention(q, k, v, dropout_p=DROPOUT, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class _Gpt(nn.Module):
    def __init__(self, layers: int, width: int, heads: int, length: int) -> None:
        super().__init__()
        self.letters, self.places = nn.Embedding(ALPHABET, width), nn.Embedding(length, width)
        nn.init.normal_(self.letters.weight, std=0.02)
        blocks = (_Block(width, heads) for _ in range(layers))
        self.body = nn.Sequential(nn.Dropout(DROPOUT), *blocks, nn.LayerNorm(width))

    def forward(self, text: Tensor, following: Tensor) -> Tensor:
        x = self.letters(text) + self.places(torch.arange(text.size(1), device=text.device))
        logits = F.linear(self.body(x), self.letters.weight)
        return F.cross_entropy(logits.flatten(0, 1), following.flatten())


def build(variant: Variant, device: torch.device, small: bool) -> Step:
    layers, width, heads, length, batch = (1, 64, 2, 32, 8) if small else (6, 384, 6, 256, 64)
    on_gpu = device.type == "cuda"
    model = _Gpt(layers, width, heads, length).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.99), weight_decay=0.1)
    scaler = torch.amp.GradScaler(device.type, enabled=on_gpu)
    program = variant.adapt(model)
    corpus = torch.randint(ALPHABET, (1 << 16,))

    def sample() -> Tensor:
        starts = torch.randint(len(corpus) - length, (batch,)).tolist()
        passages = torch.stack([corpus[start : start + length + 1] for start in starts])
        return passages.pin_memory().to(device, non_blocking=True) if on_gpu else passages

    def step() -> Tensor:
        for _ in range(MICRO_BATCHES):
            passages = sample()
            with torch.autocast(device.type, torch.float16, enabled=on_gpu):
                loss = program(passages[:, :-1], passages[:, 1:]) / MICRO_BATCHES
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.detach()

    return step
