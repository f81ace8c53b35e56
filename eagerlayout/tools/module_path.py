"""Finds the `nn.Module` that is running, by its path within the model."""

from __future__ import annotations

import sys
from types import FrameType

from torch import nn

# Reading a frame's locals keeps them alive, which is harmless only in a frame that never rebinds any.
_CALL = nn.Module._wrapped_call_impl.__code__


def current() -> str:
    """Such as "ResNet.layer1.0.conv1". Touches no tensor. Empty outside any module's call."""
    names: list[str] = []
    top: nn.Module | None = None
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is _CALL:
            caller = frame.f_locals["self"]
            if top is None:
                top = caller
            elif (below := _names_from(caller, top)) is not None:
                top, names = caller, below + names
        frame = frame.f_back
    return "" if top is None else ".".join([type(top).__name__, *names])


def _names_from(parent: nn.Module, wanted: nn.Module) -> list[str] | None:
    """Breadth first, since only containers such as a `ModuleList` usually lie in between."""
    queue: list[tuple[nn.Module, list[str]]] = [(parent, [])]
    seen = {id(parent)}
    for module, names in queue:
        if module is wanted:
            return names
        for name, child in list(module._modules.items()):
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                queue.append((child, [*names, name]))
    return None
