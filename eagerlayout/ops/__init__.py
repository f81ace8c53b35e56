"""What the runtime knows about each op. Importing a family enters its rows in `table.ROWS`."""

from . import (
    activations,
    copies,
    dropout,
    factories,
    foreach,
    gates,
    indexing,
    interpolation,
    losses,
    movement,
    norms,
    pointwise,
    pooling,
    reductions,
    softmax,
)

__all__ = [
    "activations",
    "copies",
    "dropout",
    "factories",
    "foreach",
    "gates",
    "indexing",
    "interpolation",
    "losses",
    "movement",
    "norms",
    "pointwise",
    "pooling",
    "reductions",
    "softmax",
]
