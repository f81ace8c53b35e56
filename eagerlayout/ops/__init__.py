"""What the runtime knows about each op. Importing a family enters its rows in `table.ROWS`."""

from . import activations, copies, factories, losses, norms, pointwise, pooling, reductions

__all__ = ["activations", "copies", "factories", "losses", "norms", "pointwise", "pooling", "reductions"]
