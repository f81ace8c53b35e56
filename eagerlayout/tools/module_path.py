"""Finds the `nn.Module` or optimizer that is running. Touches no tensor."""

from __future__ import annotations

import itertools
import sys

from torch import nn
from torch.optim import Optimizer

from .source_line import is_users, outwards

# Reading a frame's locals keeps them alive, which is harmless only in a frame that drops none of them.
_MODULE_CALL = nn.Module._wrapped_call_impl.__code__
_OPTIMIZER_STEP = Optimizer.profile_hook_step(lambda: None).__code__


def current() -> str:
    """Such as "ResNet.layer1.0.conv1" or "AdamW.step()". Empty outside both."""
    modules = [frame.f_locals["self"] for frame in outwards(sys._getframe()) if frame.f_code is _MODULE_CALL]
    if not modules:
        optimizer = running_optimizer()
        return "" if optimizer is None else f"{type(optimizer).__name__}.step()"
    names = [type(modules[-1]).__name__]
    for caller, callee in itertools.pairwise(reversed(modules)):
        names += _names_from(caller, callee)
    return ".".join(names)


def running_optimizer() -> Optimizer | None:
    """One of torch's, in its own code: a step may also run a closure, with the whole model in it."""
    for frame in itertools.takewhile(lambda frame: not is_users(frame), outwards(sys._getframe())):
        if frame.f_code is _OPTIMIZER_STEP:
            optimizer: Optimizer = frame.f_locals["self"]
            return optimizer
    return None


def _names_from(parent: nn.Module, wanted: nn.Module) -> list[str]:
    """Breadth first, since only containers such as a `ModuleList` usually lie in between.

    A module that its caller does not own goes by its class.
    """
    queue: list[tuple[nn.Module, list[str]]] = [(parent, [])]
    seen = {id(parent)}
    for module, names in queue:
        if module is wanted:
            return names
        for name, child in list(module._modules.items()):
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                queue.append((child, [*names, name]))
    return [type(wanted).__name__]
