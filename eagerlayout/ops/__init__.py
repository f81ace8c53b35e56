"""What the runtime knows about each op. Importing a family enters its rows in `table.ROWS`."""

from . import activations, copies, factories, gates, losses, norms, pointwise, pooling, reductions, softmax

__all__ = [
    "activations",
    "copies",
    "factories",
    "gates",
    "losses",
    "norms",
    "pointwise",
    "pooling",
    "reductions",
    "softmax",
]
