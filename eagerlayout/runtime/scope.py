"""`enable()` and `disable()`, as blocks and as decorators."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import AsyncGenerator, Callable
from types import FrameType
from typing import Any, TypeVar, cast, overload

import torch
from torch.utils._contextlib import context_decorator

from ..config.settings import Environment, Settings, environment
from . import blocks, process, selfcheck
from .blocks import Block, thread
from .hooks.wrapping import untraced
from .mode import Mode

Function = TypeVar("Function", bound=Callable[..., Any])

_count_modes = torch._C._len_torch_dispatch_stack

_lock = threading.RLock()
_modes: dict[tuple[Settings, bool], Mode] = {}
# The environment variables when an outermost block without options was last entered, and the mode that it
# got. Another such block then needs no lookups, which would show in a step of 0.1 ms.
_usual: tuple[Environment, Mode] | None = None
# Called as each `enable()` block is entered, with its mode, or with None if eagerlayout cannot run.
on_enable: list[Callable[[Mode | None], None]] = []


def _mode_for(settings: Settings, interpret: bool) -> Mode | None:
    if (mode := _modes.get((settings, interpret))) is not None and process.current() is not None:
        return mode
    with _lock:
        if not _modes and process.start() is not None:
            _on_first_use()
        started = process.current()
        if started is None:
            return None
        if (mode := _modes.get((settings, interpret))) is None:
            mode = _modes[settings, interpret] = Mode(started, settings, interpret)
        return mode


@functools.cache
def _on_first_use() -> None:
    if not selfcheck.is_tested_torch() and (problem := selfcheck.run()) is not None:
        process.give_up(f"it failed its self-check on torch {torch.__version__}: {problem}")


class Scope:
    """A context manager and decorator, which may be entered many times at once."""

    def __init__(self, options: dict[str, object] | None) -> None:
        # None turns eagerlayout off.
        self._options = options
        # Its open blocks on all threads, but for those in `thread.lone`.
        self._blocks: list[Block] = []

    # Traced, a scope would swap Dynamo's modes.
    @untraced
    def __enter__(self) -> None:
        global _usual
        if self._options is not None and not (on_enable or thread.lone or thread.levels or _count_modes()):
            if not self._options and (usual := _usual) and usual[0] is environment():
                mode: Mode | None = usual[1]
            elif (mode := self._mode_within(None)) is not None and not self._options:
                _usual = environment(), mode
            if mode is not None and not mode.runtime.extension.in_generator():
                mode.runtime.extension.push_mode(mode)
                thread.lone = self._blocks, mode
                return
        self._begin(blocks.running_frames())

    def cover_thread(self) -> None:
        """Enters a block that belongs to the thread, even from within a task or a generator."""
        self._begin([])

    def _mode_within(self, outer: Mode | None) -> Mode | None:
        if self._options is None or not (variables := environment()).enabled:
            return None
        settings = outer.settings if outer else variables.settings
        settings = settings.updated(**self._options) if self._options else settings
        mode = _mode_for(settings, variables.interprets)
        for callback in tuple(on_enable):
            callback(mode)
        return mode

    def _begin(self, running: list[FrameType]) -> None:
        block = blocks.prepare(running)
        block.mode = self._mode_within(block.outer)
        if block.outer is not None and block.mode is not block.outer:
            block.outer.runtime.extension.flush("the block was left")
        blocks.begin(block, running)
        self._blocks.append(block)

    @untraced
    def __exit__(self, *exception: object) -> None:
        if (lone := thread.lone) is not None and lone[0] is self._blocks:
            extension = lone[1].runtime.extension
            if extension.pop_mode():
                thread.lone = None
                extension.end_block()
                return
            blocks.list_lone_block()
        if not (candidates := self._blocks.copy()):
            return
        block = candidates[0] if len(candidates) == 1 else blocks.ending(candidates)
        self._blocks.remove(block)
        block.level.remove(block)
        if (mode := block.mode) is not None and not (mode is block.outer is block.level.installed):
            mode.runtime.extension.end_block()

    def __call__(self, function: Function) -> Function:
        # A scope for each call need not search for the block that it leaves.
        scope = functools.partial(Scope, self._options)
        if inspect.iscoroutinefunction(function):
            return cast(Function, _wrap_coroutine(scope, function))
        if inspect.isasyncgenfunction(function):
            return cast(Function, _wrap_async_generator(scope, function))
        return cast(Function, context_decorator(scope, function))


def _wrap_coroutine(scope: Callable[[], Scope], function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        with scope():
            return await function(*args, **kwargs)

    return wrapper


def _wrap_async_generator(scope: Callable[[], Scope], function: Callable[..., Any]) -> Callable[..., Any]:
    """Each step is a block of its own, as for a plain generator."""

    @functools.wraps(function)
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator = function(*args, **kwargs)
        # The event loop must not learn of it, or would close it at the same time as the wrapper does.
        hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
        try:
            step = generator.asend(None)
        finally:
            sys.set_asyncgen_hooks(*hooks)
        while True:
            try:
                with scope():
                    item = await step
            except StopAsyncIteration:
                return
            try:
                step = generator.asend((yield item))
            except BaseException as error:
                step = generator.athrow(error)

    return wrapper


@overload
def enable(function: Function, /) -> Function: ...
@overload
def enable(**options: object) -> Scope: ...
def enable(function: Callable[..., Any] | None = None, /, **options: object) -> Callable[..., Any]:
    """Speeds up the PyTorch ops in a `with` block or a decorated function.

    A block covers the thread, task or generator that entered it, and the tasks that are created in it.

    An option that is not given keeps its value from the enclosing block, or else from its variable.

    Keyword Args:
        layout: Run convolutions in the layout that their backend wants.
        fusion: Fuse the ops between convolutions and matmuls into Triton kernels.
        folding: Fold constants into convolutions and keep the result, when no gradient is needed.
        launch_thread: Issue GPU work from a second thread, if there is a core for it.
        exact: Keep only what is bit-identical to eager.
        skip: Ops to leave alone, such as `["conv2d", torch.ops.aten.add]`.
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
