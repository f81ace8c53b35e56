"""A thread's open `enable()` and `disable()` blocks, and the one dispatch mode that they put on its stack.

A block belongs to the thread, an asyncio task or a generator. While all of those want the same mode, that
mode is on the stack. Otherwise a `Switch` is, and csrc/base/policy.cpp calls `switched_mode` whenever another
task or generator resumes.
"""

from __future__ import annotations

import contextvars
import functools
import inspect
import itertools
import threading
from collections.abc import Sequence
from types import FrameType

import torch

from . import frames, process
from .mode import Mode, Switch

_count_modes = torch._C._len_torch_dispatch_stack
_numbers = itertools.count()
# The number of the block that the process's switch keeps on a thread. Every other block lies within it.
OUTERMOST = -1


class Block:
    def __init__(self, level: Level, mode: Mode | None, outer: Mode | None, beneath: int) -> None:
        self.level = level
        self.mode = mode
        # The mode that applied before this block, and how many other modes lay above ours on the stack.
        self.outer, self.beneath = outer, beneath
        self.number = next(_numbers)
        self.is_open = True
        # None for the thread.
        self.owner: frames.Key | None = None
        # The task that iterates over an owner that is an async generator. The block is in that task's
        # context, but only for the tasks that the generator creates.
        self.consumer: frames.Key | None = None


class Level:
    """The blocks entered under one state of the stack.

    A thread has one level, and another for blocks entered while torch has set our mode aside, as in a custom
    op's kernel, or has replaced the switch, as in a backward hook.
    """

    def __init__(self, found: Mode | None) -> None:
        self.installed = found
        # What applies outside all of these blocks. On autograd's threads, it is the caller's mode.
        self._floor = None if isinstance(found, Switch) else found
        self._blocks: dict[frames.Key | None, list[Block]] = {}
        # How many blocks of tasks and generators have each mode.
        self._owned: dict[Mode | None, int] = {}
        # A generator may end on any thread, but only this level's thread may change `_blocks` and `_owned`.
        self._ended: list[Block] = []

    def mode_for(self, running: Sequence[FrameType]) -> Mode | None:
        """The innermost block wins. A task with none has its creator's, and failing that the thread's."""
        keys = [frames.key(frame) for frame in running]
        inherited = _latest(
            [each for each in _context.get() if each.level is self and each.consumer not in keys]
        )
        for frame, key in zip(running, keys, strict=True):
            if block := _latest(self._blocks.get(key, ())):
                return block.mode
            if inherited and frames.is_task(frame):
                return inherited.mode
        own = _latest(self._blocks.get(None, ()))
        block = inherited if inherited and (not own or own.number < inherited.number) else own
        return block.mode if block else self._floor

    def add(self, block: Block) -> None:
        siblings = self._blocks.setdefault(block.owner, [])
        siblings.insert(0 if block.number == OUTERMOST else len(siblings), block)
        if block.owner is not None:
            self._owned[block.mode] = self._owned.get(block.mode, 0) + 1
        if self not in thread.levels:
            thread.levels.append(self)
        self._settle(_count_modes() if block.number == OUTERMOST else 0)

    def remove(self, block: Block) -> None:
        block.is_open = False
        self._ended.append(block)
        if _level_with(find_mode()[0]) is self:
            self._settle(block.beneath)
        elif isinstance(self.installed, Switch):
            # The switch cannot be removed from here. It stays, doing nothing, until the thread's next block
            # ends.
            self.installed.runtime.extension.forget_choices()

    def _settle(self, beneath: int) -> None:
        """Brings the stack up to date. If it has no mode of ours, one goes under the top `beneath` others."""
        while self._ended:
            self._forget(self._ended.pop())
        own = _latest(self._blocks.get(None, ()))
        wanted = own.mode if own else self._floor
        if len(self._owned) > (wanted in self._owned):
            wanted = _switch()
        if isinstance(wanted, Switch) or isinstance(self.installed, Switch):
            _switch().runtime.extension.forget_choices()
        if wanted is not self.installed:
            self.installed = wanted
            _swap_mode(wanted, beneath)
        if not self._blocks and self in thread.levels:
            thread.levels.remove(self)

    def _forget(self, block: Block) -> None:
        self._blocks[block.owner].remove(block)
        if not self._blocks[block.owner]:
            del self._blocks[block.owner]
        if block.owner is not None:
            self._owned[block.mode] -= 1
            if not self._owned[block.mode]:
                del self._owned[block.mode]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.levels: list[Level] = []
        # The thread's only block, if it was entered by the fast path: its scope's list of blocks, and its
        # mode. It gets a `Block` only when another block begins.
        self.lone: tuple[list[Block], Mode] | None = None


thread = _Thread()
# The blocks that a task created now would inherit, oldest first. Some may have ended.
_context: contextvars.ContextVar[tuple[Block, ...]] = contextvars.ContextVar("eagerlayout", default=())


def _latest(blocks: Sequence[Block]) -> Block | None:
    for block in reversed(blocks):
        if block.is_open:
            return block
    return None


def _level_with(installed: Mode | None) -> Level | None:
    for level in reversed(thread.levels):
        if level.installed is installed:
            return level
    return None


@functools.cache
def _switch() -> Switch:
    started = process.current()
    assert started is not None
    return Switch(started, switched_mode)


def running_frames() -> list[FrameType]:
    started = process.current()
    return frames.running() if started is None or started.extension.in_generator() else []


def current_mode() -> Mode | None:
    """The mode that applies to the running code."""
    found, _ = find_mode()
    return switched_mode() if isinstance(found, Switch) else found


def switched_mode() -> Mode | None:
    """What the switch stands for, even while it is off the stack for its own handler to run."""
    for level in reversed(thread.levels):
        if isinstance(level.installed, Switch):
            return level.mode_for(running_frames())
    return None


def list_lone_block() -> None:
    if (lone := thread.lone) is not None:
        thread.lone = None
        block = Block(Level(None), lone[1], None, 0)
        block.level.installed = block.mode
        block.level.add(block)
        lone[0].append(block)


def prepare(running: Sequence[FrameType]) -> Block:
    """A block for the running code, with the mode that applies so far. It counts from `begin`."""
    found, above = find_mode()
    list_lone_block()
    level = _level_with(found) or Level(found)
    outer = level.mode_for(running) if isinstance(found, Switch) else found
    return Block(level, outer, outer, above)


def begin(block: Block, running: Sequence[FrameType]) -> None:
    if running and (owner := frames.owner(running)) is not None:
        block.owner = frames.key(owner)
        if not owner.f_code.co_flags & inspect.CO_GENERATOR:
            _context.set((*(each for each in _context.get() if each.is_open), block))
        if owner.f_code.co_flags & inspect.CO_ASYNC_GENERATOR:
            block.consumer = next((frames.key(each) for each in running if frames.is_task(each)), None)
    block.level.add(block)


def ending(candidates: Sequence[Block]) -> Block:
    """Which of a shared scope's blocks the running code is leaving."""
    for owner in (*map(frames.key, running_frames()), None):
        for block in reversed(candidates):
            if block.owner == owner and (owner is not None or block.level in thread.levels):
                return block
    return candidates[-1]


def find_mode() -> tuple[Mode | None, int]:
    """Our mode on this thread's stack, and how many modes lie above it."""
    count = _count_modes()
    for above in range(count):
        if isinstance(mode := torch._C._get_dispatch_stack_at(count - 1 - above), Mode):
            return mode, above
    return None, 0


def _swap_mode(mode: Mode | None, beneath: int) -> None:
    """Puts `mode` in the place of ours, or if there is none, under the top `beneath` others."""
    if mode is not None and not _count_modes():
        return mode.runtime.extension.push_mode(mode)
    current, above = find_mode()
    if mode is not None and current is None:
        mode.runtime.extension.distrust_earlier_nodes()
    count = min(beneath, _count_modes()) if current is None else above + 1
    lifted = [torch._C._pop_torch_dispatch_stack(None) for _ in range(count)]
    for other in (mode, *reversed(lifted)):
        if other is not None and other is not current:
            torch._C._push_on_torch_dispatch_stack(other)
