"""`enable()` and `disable()`, as blocks and as decorators."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
import warnings
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from typing import Any, TypeVar, cast, overload

import torch
from torch.utils._contextlib import context_decorator
from typing_extensions import Unpack

from ..config.settings import Environment, Options, Settings, environment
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
# While this is set, `enable()` blocks are entered as under EAGERLAYOUT=0.
_ignores_blocks = False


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


@contextlib.contextmanager
def ignoring_blocks() -> Iterator[None]:
    global _ignores_blocks, _usual
    before, _ignores_blocks, _usual = _ignores_blocks, True, None
    try:
        yield
    finally:
        _ignores_blocks = before


class Scope:
    """A context manager and decorator, which may be entered many times at once."""

    # For the instances that Dynamo makes, with no `__init__`, while it traces.
    _is_used = True

    def __init__(self, options: Mapping[str, object] | None) -> None:
        # None turns eagerlayout off.
        self._options = options
        # Its open blocks on all threads, but for those in `thread.lone`.
        self._blocks: list[Block] = []
        self._is_used = False

    def __del__(self) -> None:
        if not self._is_used and not sys.is_finalizing():
            warnings.warn(self._how_to_use(), RuntimeWarning, stacklevel=2)

    # A notebook or a prompt shows the last value and keeps it, so that no warning comes.
    def __repr__(self) -> str:
        return super().__repr__() if self._is_used else f"<{self._how_to_use()}>"

    def _how_to_use(self) -> str:
        enabled = self._options is not None
        call = f"eagerlayout.{'enable' if enabled else 'disable'}()"
        return (
            f"{call} does nothing by itself: write `with {call}:`, "
            f"or call `eagerlayout.set_enabled({enabled})` for the whole process"
        )

    # Traced, a scope would swap Dynamo's modes.
    @untraced
    def __enter__(self) -> None:
        global _usual
        self._is_used = True
        if self._options is not None and not (on_enable or thread.lone or thread.levels or _count_modes()):
            if not self._options and (usual := _usual) and usual[0] is environment():
                mode: Mode | None = usual[1]
            elif (mode := self._mode_within(None)) is not None and not self._options:
                _usual = environment(), mode
            if mode is not None and not mode.runtime.extension.in_generator():
                mode.runtime.extension.push_mode(mode)
                thread.lone = self._blocks, mode
                return
        self._begin()

    def cover_thread(self) -> Callable[[], None]:
        """Enters the thread's outermost block, whatever code is running. Returns the way to leave it."""
        self._is_used = True
        block = blocks.prepare([])
        block.number, block.outer, block.mode = blocks.OUTERMOST, None, self._mode_within(None)
        blocks.begin(block, [])
        self._blocks.append(block)
        return self.__exit__

    def _mode_within(self, outer: Mode | None) -> Mode | None:
        if self._options is None or _ignores_blocks or not (variables := environment()).enabled:
            return None
        settings = outer.settings if outer else variables.settings
        settings = settings.updated(**self._options) if self._options else settings
        mode = _mode_for(settings, variables.interprets)
        for callback in tuple(on_enable):
            callback(mode)
        return mode

    def _begin(self) -> None:
        running = blocks.running_frames()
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
        self._is_used = True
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
def enable(function: Function, /, *, enabled: bool = True, **options: Unpack[Options]) -> Function: ...
@overload
def enable(*, enabled: bool = True, **options: Unpack[Options]) -> Scope: ...
def enable(
    function: Callable[..., Any] | None = None, /, *, enabled: bool = True, **options: Unpack[Options]
) -> Callable[..., Any]:
    """Speeds up the PyTorch ops in a `with` block or a decorated function.

    A block covers the thread, task or generator that entered it, and the tasks that are created in it.

    An option that is not given keeps its value from the enclosing block, or else from its variable.

    Keyword Args:
        enabled: With False, this is `disable()`.
        layout: Run convolutions in the layout that their backend wants.
        fusion: Fuse the ops between convolutions and matmuls into generated kernels.
        folding: Fold constants into convolutions and keep the result, when no gradient is needed.
        launch_thread: Issue GPU work from a second thread, if there is a core for it.
        exact: Keep only what is bit-identical to eager.
        skip: Ops to leave alone, such as `["conv2d", torch.ops.aten.add]`.
    """
    return _as_scope_or_decorator(function, checked_options(enabled, options))


@overload
def disable(function: Function, /) -> Function: ...
@overload
def disable() -> Scope: ...
def disable(function: Callable[..., Any] | None = None, /) -> Callable[..., Any]:
    """Runs a `with` block or a decorated function as stock eager."""
    return _as_scope_or_decorator(function, None)


def is_enabled() -> bool:
    """Whether eagerlayout applies to the calling code. False if it cannot start, or under EAGERLAYOUT=0."""
    return blocks.current_mode() is not None


def checked_options(enabled: bool, options: Options) -> Mapping[str, object] | None:
    """The argument for `Scope`. Raises TypeError or ValueError."""
    if not isinstance(enabled, bool):
        raise TypeError(f"eagerlayout: enabled must be True or False, but got {enabled!r}")
    if options:
        Settings().updated(**options)
    return options if enabled else None


def _as_scope_or_decorator(function: object, options: Mapping[str, object] | None) -> Callable[..., Any]:
    if function is None:
        return Scope(options)
    if not callable(function) or isinstance(function, torch.nn.Module):
        remedy = (
            "write `with eagerlayout.enable(enabled=flag):` or `eagerlayout.set_enabled(flag)`"
            if isinstance(function, bool)
            else "call a model inside `with eagerlayout.enable():`"
        )
        raise TypeError(
            f"eagerlayout: expected a function to decorate, but got {type(function).__name__}; {remedy}"
        )
    return Scope(options)(function)
