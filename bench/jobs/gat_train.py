"""Trains a graph network in float32, on the whole of a random graph as large as ogbn-arxiv."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.harness.variants import Variant
from bench.jobs.common import Step

WIDTH = 128
HEADS = 4
CLASSES = 40


class _NodeClassifier(nn.Module):
    def __init__(self) -> None:
        from torch_geometric.nn import GATConv, SAGEConv

        super().__init__()
        self.attentions = nn.ModuleList(
            GATConv(WIDTH, WIDTH // HEADS, heads=HEADS, dropout=dropout) for dropout in (0.1, 0.0)
        )
        self.norms = nn.ModuleList(nn.BatchNorm1d(WIDTH) for _ in self.attentions)
        self.head = SAGEConv(WIDTH, CLASSES)

    def forward(self, features: Tensor, edges: Tensor) -> Tensor:
        for attention, norm in zip(self.attentions, self.norms, strict=True):
            features = F.dropout(F.elu(norm(attention(features, edges))), 0.5)
        return self.head(features, edges).log_softmax(-1)


def build(variant: Variant, device: torch.device, small: bool) -> Step:
    model = _NodeClassifier().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    program = variant.adapt(model)

    node_count, edge_count = (300, 2000) if small else (169_343, 1_166_243)
    features = torch.randn(node_count, WIDTH, device=device)
    labels = torch.randint(CLASSES, (node_count,), device=device)
    edges = torch.randint(node_count, (2, edge_count), device=device)
    training_nodes = torch.randperm(node_count, device=device)[: node_count // 2]

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = F.nll_loss(program(features, edges)[training_nodes], labels[training_nodes])
        loss.backward()
        optimizer.step()
        loss.item()  # Logging waits for the GPU.
        return loss.detach()

    return step
