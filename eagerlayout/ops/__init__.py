"""What the runtime knows about each op. Importing a family enters its rows in `table.ROWS`."""

from . import copies, losses, norms, pointwise, pooling, reductions

__all__ = ["copies", "losses", "norms", "pointwise", "pooling", "reductions"]
