"""Normalisations, written as reductions and pointwise ops so that they fuse with their neighbours."""

from . import batch, group, layer

__all__ = ["batch", "group", "layer"]
