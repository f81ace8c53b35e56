"""The user's switches: environment variables and the keyword arguments of `enable()`."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from . import op_names

if TYPE_CHECKING:
    from torch._ops import OpOverload, OpOverloadPacket

_TRUE = ("1", "true", "on", "yes")
_FALSE = ("0", "false", "off", "no")
_SWITCHES = ("layout", "fusion", "folding", "launch_thread", "exact")
# Switches that only a variable sets.
_VARIABLES = ("force", "cpu_kernels")

_reported: set[str] = set()


class Options(TypedDict, total=False):
    """The keyword arguments of `enable()`, which `Settings` describes. None is as good as no value."""

    layout: bool | None
    fusion: bool | None
    folding: bool | None
    launch_thread: bool | None
    exact: bool | None
    skip: str | OpOverload | OpOverloadPacket | Iterable[str | OpOverload | OpOverloadPacket] | None


OPTIONS = tuple(Options.__annotations__)


def _warn_once(message: str) -> None:
    if message not in _reported:
        _reported.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def flag(name: str, default: bool | None = None) -> bool | None:
    """Read the environment variable `name` as a switch; `default` if it is unset, empty or unreadable."""
    value = os.environ.get(name, "").strip()
    if value.lower() in _TRUE:
        return True
    if value.lower() in _FALSE:
        return False
    if value:
        _warn_once(f"eagerlayout: ignoring {name}={value!r}; use {'/'.join(_TRUE)} or {'/'.join(_FALSE)}.")
    return default


@dataclasses.dataclass(frozen=True)
class Settings:
    """Which optimisations may run.

    Attributes:
        layout: Run convolutions and their neighbours in a hidden memory layout.
        fusion: Defer ops and fuse them into generated kernels.
        folding: Fold batch norms into convolution weights when no gradient is needed.
        launch_thread: Issue GPU work from a second thread.
        exact: Keep only what is bit-identical to eager.
        skip: Ops to leave to stock eager, as "aten::add" (every overload) or "aten::add.Tensor".
        force: Ignore profitability thresholds and compile synchronously.
        cpu_kernels: Compile fused kernels for the CPU.
    """

    layout: bool = True
    fusion: bool = True
    folding: bool = True
    launch_thread: bool = True
    exact: bool = False
    skip: frozenset[str] = frozenset()
    force: bool = False
    cpu_kernels: bool = True

    def __post_init__(self) -> None:
        for name in (*_SWITCHES, *_VARIABLES):
            value = getattr(self, name)
            if not isinstance(value, bool):
                raise TypeError(f"eagerlayout: {name} must be True or False, but got {value!r}")
        # One spelling for each op, so that settings which mean the same compare and hash the same.
        object.__setattr__(self, "skip", _op_names(self.skip))

    @classmethod
    def from_environment(cls) -> Settings:
        """The defaults, overridden by the `EAGERLAYOUT_*` variables. A bad value warns and is ignored."""
        switches = {name: flag(f"EAGERLAYOUT_{name.upper()}") for name in (*_SWITCHES, *_VARIABLES)}
        skip: set[str] = set()
        for word in _words(os.environ.get("EAGERLAYOUT_SKIP", "")):
            try:
                skip |= op_names.parse(word)
            except ValueError as error:
                _warn_once(f"{error}. Ignoring that word of EAGERLAYOUT_SKIP.")
        return cls(skip=frozenset(skip), **{name: on for name, on in switches.items() if on is not None})

    def updated(self, **options: object) -> Settings:
        """A copy with `enable()`'s keyword arguments applied. An option given as None keeps its value."""
        for name in options:
            if name not in OPTIONS:
                raise TypeError(f"eagerlayout: unknown option {name!r}; the options are {', '.join(OPTIONS)}")
        changes = {name: value for name, value in options.items() if value is not None}
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]  # __post_init__ checks the types

    def skips(self, name: str, overload: str) -> bool:
        """Whether to leave an op alone. `name` is like "aten::add"; the default overload may be ""."""
        return name in self.skip or f"{name}.{overload or 'default'}" in self.skip


class Off(Settings):
    """For code outside every block, while another task's or generator's block keeps a mode on the stack."""

    def __init__(self) -> None:
        super().__init__(layout=False, fusion=False, folding=False, launch_thread=False)

    def skips(self, name: str, overload: str) -> bool:
        return True


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _op_names(ops: object) -> frozenset[str]:
    if isinstance(ops, str):
        return frozenset().union(*map(op_names.parse, _words(ops)))
    if hasattr(ops, "_qualified_op_name"):  # An OpOverloadPacket, which is iterable too.
        return frozenset({ops._qualified_op_name})
    if hasattr(ops, "_schema"):  # An OpOverload.
        return frozenset({f"{ops._schema.name}.{ops._schema.overload_name or 'default'}"})
    if isinstance(ops, Iterable) and not isinstance(ops, bytes):
        return frozenset().union(*map(_op_names, ops))
    raise TypeError(f"eagerlayout: skip expects ops such as 'add' or torch.ops.aten.add, but got {ops!r}")


class Environment(NamedTuple):
    """What the variables say."""

    enabled: bool
    interprets: bool
    settings: Settings


# All of the process's variables when they were last read, and what they said.
_last_read: tuple[dict[object, object], Environment] | None = None


def environment() -> Environment:
    """The same object for as long as no variable changes."""
    global _last_read
    # Each lookup in `os.environ` encodes and raises, which a small model's step would notice.
    variables: Any = getattr(os.environ, "_data", os.environ)
    if (last := _last_read) is None or last[0] != variables:
        seen = dict(variables)
        enabled, interprets = bool(flag("EAGERLAYOUT", True)), bool(flag("TRITON_INTERPRET"))
        last = _last_read = seen, Environment(enabled, interprets, Settings.from_environment())
    return last[1]
