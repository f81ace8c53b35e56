"""Translates the names by which users know ops into the dispatcher's, for `skip`."""

from __future__ import annotations

import difflib
import dis
import functools
import inspect
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch

_QUALIFIED = (
    r"(?P<namespace>\w+)::(?P<name>\w+)(?:\.(?P<overload>\w+))?",
    r"torch\.ops\.(?P<namespace>\w+)\.(?P<name>\w+)(?:\.(?P<overload>\w+))?",
    r"(?P<namespace>aten)\.(?P<name>\w+)(?:\.(?P<overload>\w+))?",
)
# Modules whose functions are ops such as `linalg_norm`.
_PREFIXES = ("linalg", "special", "fft")
_FUNCTION = (
    rf"(?:torch\.)?(?:(?P<module>nn\.functional|F|Tensor|{'|'.join(_PREFIXES)})\.)?"
    r"(?P<name>\w+)(?:\.(?P<overload>\w+))?"
)
# Methods that torch's bindings turn into `to`.
_CASTS = frozenset("bfloat16 bool byte char cpu cuda double float half int long short type".split())


@functools.cache
def parse(text: str) -> frozenset[str]:
    """The ops that `text` names, each as "aten::add" (every overload) or "aten::add.Tensor"."""
    if match := next(filter(None, (re.fullmatch(spelling, text) for spelling in _QUALIFIED)), None):
        name = f"{match['namespace']}::{match['name']}"
    elif match := re.fullmatch(_FUNCTION, text):
        if not match["overload"] and (ops := _ops_of(match["module"], match["name"])):
            return ops
        name = f"aten::{match['name']}"
    else:
        raise ValueError(
            f"eagerlayout: skip expects names like 'conv2d' or 'aten::add.Tensor', but got {text!r}"
        )
    overload = match["overload"]
    # A custom op may be registered later, so its name cannot be checked.
    if name.startswith("aten::"):
        if name not in _built_in():
            raise _unknown(text, match["name"], _known_names())
        if overload and overload not in _built_in()[name]:
            raise _unknown(text, text, (f"{match['name']}.{each}" for each in _built_in()[name]))
    return frozenset({f"{name}.{overload}" if overload else name})


def overloads(skipped: str) -> list[tuple[str, str]]:
    """The names and overloads of one of `parse`'s results. A custom op's default one need not exist yet."""
    name, _, overload = skipped.partition(".")
    found = [overload] if overload else _built_in().get(name) or _registered().get(name, ["default"])
    return [(name, "" if each == "default" else each) for each in found]


def _registered() -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for op in torch._C._dispatch_get_all_op_names():
        name, _, overload = op.partition(".")
        found.setdefault(name, []).append(overload or "default")
    return found


@functools.cache
def _built_in() -> dict[str, list[str]]:
    return {name: found for name, found in _registered().items() if name.startswith("aten::")}


def _ops_of(module: str | None, name: str) -> frozenset[str]:
    """The op of that name, and those that torch's Python functions of that name call."""
    functional = torch.nn.functional
    owners: dict[str | None, tuple[object, ...]] = {
        None: (functional, torch, torch.Tensor),
        "F": (functional,),
        "nn.functional": (functional,),
        "Tensor": (torch.Tensor,),
    }
    names = {f"{module}_{name}" if module in _PREFIXES else name}
    if module in (None, "Tensor") and name in _CASTS:
        names.add("to")
    for owner in owners.get(module, ()):
        # `getattr` would import torch's lazy submodules.
        function = vars(owner).get(name)
        if function is not None and _is_op_function(function):
            names.update(_names_used(function, set()))
    return frozenset(_built_in().keys() & {f"aten::{each}" for each in names})


def _is_op_function(function: Any) -> bool:
    modules = ("torch.nn.functional", "torch.functional", "torch._tensor")
    return inspect.isbuiltin(function) or (inspect.isfunction(function) and function.__module__ in modules)


def _names_used(function: Any, seen: set[object]) -> Iterator[str]:
    """Reads the bytecode, as calling the function would need arguments for each of its branches."""
    if inspect.isbuiltin(function):
        yield function.__name__
    elif function not in seen:
        seen.add(function)
        # The pooling functions choose between two others, which they hold in a closure.
        called = [cell.cell_contents for cell in function.__closure__ or ()]
        previous = None
        for instruction in dis.get_instructions(function):
            if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                yield f"{previous}_{instruction.argval}" if previous in _PREFIXES else instruction.argval
            elif instruction.opname == "LOAD_GLOBAL":
                called.append(function.__globals__.get(instruction.argval))
            previous = instruction.argval
        for other in filter(_is_op_function, called):
            yield from _names_used(other, seen)


def _known_names() -> list[str]:
    functions = [name for name, each in vars(torch.nn.functional).items() if _is_op_function(each)]
    ops = [name.removeprefix("aten::") for name in _registered()]
    return [*ops, *(name for name in functions if _ops_of("F", name))]


def _unknown(text: str, word: str, known: Iterable[str]) -> ValueError:
    by_lower_case = {name.lower(): name for name in known}
    (nearest,) = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0)
    return ValueError(
        f"eagerlayout: skip got {text!r}, which is no op's name; the nearest is {by_lower_case[nearest]!r}"
    )
