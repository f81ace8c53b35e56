"""Replaces a function by a wrapper, under every name that it has been given."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch.backends import ContextProp

Function = Callable[..., Any]
Wrapped = TypeVar("Wrapped", bound=Function)

# The wrappers whose aliases have yet to be rebound, by the id of what they wrap.
_wrappers: dict[int, Function] = {}


def replace(owner: object, name: str, make_wrapper: Callable[[Function], Function]) -> None:
    """Some builds of torch lack some names, which are passed over."""
    if (original := getattr(owner, name, None)) is not None:
        wrapper = _wrappers[id(original)] = functools.wraps(original)(make_wrapper(original))
        setattr(owner, name, wrapper)


def run_before(owner: object, name: str, action: Function) -> None:
    """Makes `owner.name(...)` call `action` with the same arguments first."""

    def make_wrapper(original: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            action(*args, **kwargs)
            return original(*args, **kwargs)

        return wrapper

    replace(owner, name, make_wrapper)


def run_after(owner: object, name: str, action: Function) -> None:
    """Makes `owner.name(...)` call `action` with the same arguments last, even if it raises."""

    def make_wrapper(original: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                return original(*args, **kwargs)
            finally:
                action(*args, **kwargs)

        return wrapper

    replace(owner, name, make_wrapper)


def untraced(function: Wrapped) -> Wrapped:
    """As `torch.compiler.disable`, without importing Dynamo."""
    frames: Any = torch._C._dynamo.eval_frame
    # An untested torch may have renamed these.
    with contextlib.suppress(AttributeError, TypeError):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True
    return function


def rebind_aliases() -> None:
    """Reaches the names made by `from ... import`, and the setters behind `torch.backends`' flags."""
    modules = [each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType)]
    # An ordinary lookup would make a lazy module load.
    namespaces = [object.__getattribute__(module, "__dict__") for module in modules]
    for kind in set(map(type, modules)):
        namespaces += [vars(each) for each in vars(kind).values() if type(each) is ContextProp]
    for namespace in namespaces:
        for name, value in list(namespace.items()):
            if id(value) in _wrappers:
                namespace[name] = _wrappers[id(value)]
    _wrappers.clear()
