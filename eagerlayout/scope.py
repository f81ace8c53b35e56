"""`enable()` and `disable()`: putting the mode on a thread's stack and taking it off."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast, overload

import torch
from torch.utils._contextlib import context_decorator

from . import runtime, selfcheck
from .mode import Mode
from .settings import Environment, Settings, environment

Function = TypeVar("Function", bound=Callable[..., Any])

_count_modes = torch._C._len_torch_dispatch_stack

_lock = threading.RLock()
_modes: dict[tuple[Settings, bool], Mode] = {}
# The variables under which an outermost block without options was last entered, and the mode that it got.
# Another such block needs no lookups, which a step of 0.1 ms would notice.
_usual: tuple[Environment, Mode] | None = None
# Called as each `enable()` block is entered, with its mode, or with None if eagerlayout cannot run.
on_enable: list[Callable[[Mode | None], None]] = []


def _mode_for(settings: Settings, interpret: bool) -> Mode | None:
    if (mode := _modes.get((settings, interpret))) is not None and runtime.current() is not None:
        return mode
    with _lock:
        if not _modes and runtime.start() is not None:
            _on_first_use()
        started = runtime.current()
        if started is None:
            return None
        if (mode := _modes.get((settings, interpret))) is None:
            mode = _modes[settings, interpret] = Mode(started, settings, interpret)
        return mode


@functools.cache
def _on_first_use() -> None:
    if not selfcheck.is_tested_torch() and (problem := selfcheck.run()) is not None:
        runtime.give_up(f"it failed its self-check on torch {torch.__version__}: {problem}")


def find_mode() -> tuple[Mode | None, int]:
    """Our mode on this thread's stack, and how many modes lie above it."""
    count = _count_modes()
    for above in range(count):
        if isinstance(mode := torch._C._get_dispatch_stack_at(count - 1 - above), Mode):
            return mode, above
    return None, 0


def _swap_mode(mode: Mode | None, beneath: int) -> None:
    """Takes our mode off the stack, wherever it is, and puts `mode` under the top `beneath` others."""
    current, above = find_mode()
    if mode is not None and current is None:
        mode.runtime.extension.distrust_earlier_nodes()
    lifted = [torch._C._pop_torch_dispatch_stack(None) for _ in range(above + (current is not None))]
    others = [other for other in lifted if other is not current]
    while len(others) < beneath and _count_modes():
        others.append(torch._C._pop_torch_dispatch_stack(None))
    for other in reversed([*others[:beneath], mode, *others[beneath:]]):
        if other is not None:
            torch._C._push_on_torch_dispatch_stack(other)


def _untraced(function: Function) -> Function:
    """As `torch.compiler.disable`, without importing Dynamo. Traced, a scope would swap Dynamo's modes."""
    frames: Any = torch._C._dynamo.eval_frame
    # An untested torch may have renamed these.
    with contextlib.suppress(AttributeError, TypeError):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True
    return function


class Scope:
    """A context manager and decorator. A thread's stack holds at most one mode of ours."""

    def __init__(self, options: dict[str, object] | None) -> None:
        # None turns eagerlayout off.
        self._options = options
        # For each thread, what each unfinished entry found and put on. A `threading.local` is slow to make.
        # An entry that reuses `_usual` is not listed. It is made only while no other is, so it ends last.
        self._entries: dict[int, list[tuple[Mode | None, int, Mode | None]]] = {}

    @_untraced
    def __enter__(self) -> None:
        global _usual
        is_usual = self._options == {} and not (self._entries or on_enable or _count_modes())
        if is_usual and (usual := _usual) and usual[0] is environment():
            usual[1].runtime.extension.push_mode(usual[1])
            return
        outer, above = find_mode()
        mode = None
        if self._options is not None and (variables := environment()).enabled:
            settings = outer.settings if outer else variables.settings
            settings = settings.updated(**self._options) if self._options else settings
            mode = _mode_for(settings, variables.interprets)
            if is_usual and mode is not None:
                _usual = variables, mode
            for callback in tuple(on_enable):
                callback(mode)
        if outer is None and mode is not None:
            mode.runtime.extension.push_mode(mode)
        elif outer is not None and mode is not outer:
            outer.runtime.extension.flush("the block was left")
            _swap_mode(mode, 0)
        self._entries.setdefault(threading.get_ident(), []).append((outer, above, mode))

    @_untraced
    def __exit__(self, *exception: object) -> None:
        if self._entries and (thread := threading.get_ident()) in self._entries:
            outer, above, mode = self._entries[thread].pop()
            if not self._entries[thread]:
                del self._entries[thread]
        else:
            # Any mode of ours serves to take the current one off.
            outer, above, mode = None, 0, _usual and _usual[1]
        if mode is outer:
            return
        if mode is None or outer is not None or not mode.runtime.extension.pop_mode():
            _swap_mode(outer, above)
        if mode is not None:
            mode.runtime.extension.end_block()

    def __call__(self, function: Function) -> Function:
        if inspect.iscoroutinefunction(function):
            raise TypeError("eagerlayout: cannot decorate an async function; use a `with` block inside it")
        return cast(Function, context_decorator(lambda: self, function))


@overload
def enable(function: Function, /) -> Function: ...
@overload
def enable(**options: object) -> Scope: ...
def enable(function: Callable[..., Any] | None = None, /, **options: object) -> Callable[..., Any]:
    """Speeds up the PyTorch ops that this thread runs, in a `with` block or a decorated function.

    An option that is not given keeps its value from the enclosing block, or else from its variable.

    Keyword Args:
        layout: Run convolutions in the layout that their backend wants.
        fusion: Fuse the ops between convolutions and matmuls into Triton kernels.
        folding: Fold constants into convolutions and keep the result, when no gradient is needed.
        exact: Keep only what is bit-identical to eager.
        skip: Ops to leave alone, such as `["gelu", torch.ops.aten.add]`.
    """
    if options:
        Settings().updated(**options)
    return _as_scope_or_decorator(function, options)


@overload
def disable(function: Function, /) -> Function: ...
@overload
def disable() -> Scope: ...
def disable(function: Callable[..., Any] | None = None, /) -> Callable[..., Any]:
    """Runs a `with` block or a decorated function as stock eager."""
    return _as_scope_or_decorator(function, None)


def _as_scope_or_decorator(function: object, options: dict[str, object] | None) -> Callable[..., Any]:
    if function is None:
        return Scope(options)
    if not callable(function) or isinstance(function, torch.nn.Module):
        raise TypeError(
            f"eagerlayout: expected a function to decorate, but got {type(function).__name__}; "
            "call a model inside `with eagerlayout.enable():`"
        )
    return Scope(options)(function)
