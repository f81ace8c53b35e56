"""Torch's own test databases. They take seconds to import, so they are loaded on use, not at collection."""

import functools
import importlib

import torch


@functools.cache
def _load(module):
    # Importing torch's test helpers freezes `torch.backends`' flags; this block thaws them on its way out.
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        return importlib.import_module(f"torch.testing._internal.{module}")


def ops():
    return _load("common_methods_invocations").op_db


def foreach_ops():
    module = _load("common_methods_invocations")
    kinds = ("unary", "binary", "pointwise", "reduce", "other")
    return [op for kind in kinds for op in getattr(module, f"foreach_{kind}_op_db")]


def modules():
    return _load("common_modules").module_db


def spread(samples, count):
    """At most `count` samples, or all for None. The last ones tend to be the most demanding."""
    samples = list(samples)
    return samples if count is None else samples[:: -max(1, len(samples) // count)][:count]
