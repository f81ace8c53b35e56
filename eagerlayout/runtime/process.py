"""The process's one runtime: the extension, started and joined to the Python side."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch

from .. import native
from ..compile.service import KernelService
from ..config import targets
from ..config.limits import LIMITS
from ..config.settings import flag
from ..lowering.primitives import Primitives
from ..lowering.reasons import Reason
from ..native.interface import Extension, KernelSlot
from ..ops import layouts, replaced, unfused
from . import hooks


@dataclass(frozen=True)
class Event:
    """One decision of the runtime."""

    # One of the kinds that tools/report.py lists.
    kind: str
    # The op at which it was taken; empty at a barrier or a flush.
    op: str
    # The strategy, the kernel's name or the reason.
    detail: str
    bytes: int
    # Ops outside every block are reported later, added up for each thread. This is its native id.
    count: int = 1
    thread: int | None = None


Listener = Callable[[Event], None]


class Runtime:
    def __init__(self, extension: Extension) -> None:
        self.extension = extension
        self.primitives = Primitives(extension, replaced.is_replaced)
        self.kernels = KernelService(extension, self.primitives.by_id)
        self._listeners: list[Listener] = []
        extension.start(self, torch._C._dynamo.eval_frame.set_eval_frame, LIMITS, targets.GPU, targets.CPU)
        extension.register_kernels()
        hooks.connect(extension, self.kernels.wait)
        layouts.on_change.append(extension.forget_rules)

    def listen(self, listener: Listener) -> None:
        """Calls `listener` on the deciding thread, under the runtime's lock: it must not touch tensors."""
        self.extension.report_uncovered_ops()
        self._listeners = [*self._listeners, listener]
        self.extension.set_reporting(True)

    def stop_listening(self, listener: Listener) -> None:
        self.extension.report_uncovered_ops()
        self._listeners = [other for other in self._listeners if other != listener]
        self.extension.set_reporting(bool(self._listeners))

    def report(self, kind: str, op: str, detail: str, size: int) -> None:
        self._tell(Event(kind, op, detail, size))

    def report_unfused(self, name: str, overload: str, reason: str, arguments: int, results: int) -> None:
        if kind := unfused.kind_of(name, overload):
            op = f"{name}.{overload}" if overload else name
            # Another task's block may keep a mode on the thread, which then sees the ops outside it too.
            kind = "uncovered" if reason == Reason.OUTSIDE.value else kind
            self._tell(Event(kind, op, reason, unfused.bytes_moved(name, arguments, results)))

    def report_uncovered(
        self, name: str, overload: str, thread: int, in_backward: bool, count: int, size: int
    ) -> None:
        if size and unfused.kind_of(name, overload):
            op = f"{name}.{overload}" if overload else name
            reason = Reason.BACKWARD_OUTSIDE if in_backward else Reason.OUTSIDE
            self._tell(Event("uncovered", op, reason.value, size, count, thread))

    def _tell(self, event: Event) -> None:
        for listener in self._listeners:
            listener(event)

    def check_kernels(self) -> bool:
        """Returns whether a shortcut in the extension would skip a kernel of the program's."""
        if replaced.has_changed():
            self.extension.forget_rules()
        hooks.launch_thread.hold("an op has a kernel in Python", replaced.any_op_may_call_python())
        return replaced.is_any_shortcut_op_replaced()

    def compile_now(self, slot: KernelSlot) -> None:
        with torch._C.DisableTorchFunction():
            self.kernels.compile_now(slot)


_lock = threading.RLock()
_started = False
_runtime: Runtime | None = None


def start() -> Runtime | None:
    """The runtime, which the first call builds and starts. None, after one warning, if it cannot run."""
    global _started, _runtime
    with _lock:
        if not _started:
            extension = native.load()
            _runtime = Runtime(cast(Extension, extension)) if extension else None
            _started = True
        return _runtime


def current() -> Runtime | None:
    """The runtime, if it has been started."""
    return _runtime


def why_off() -> str:
    """For a message, where a block did not turn eagerlayout on."""
    return "`python -m eagerlayout doctor` says why" if flag("EAGERLAYOUT", True) else "EAGERLAYOUT=0 is set"


def give_up(problem: str) -> None:
    """Leaves the rest of the program to stock eager."""
    global _runtime
    _runtime = None
    warnings.warn(f"eagerlayout is off: {problem}", RuntimeWarning, stacklevel=2)


@dataclass(frozen=True)
class Stats:
    """Counters for the whole process, since the last `reset_stats()`.

    Attributes:
        hidden_convs: Convolutions, forward or backward, run in a hidden layout.
        restores: Hidden activations copied back to eager's layout.
        fused_ops: Ops run inside fused kernels.
        launches: Fused kernels launched.
        replays: Pending graphs run through ATen, for want of a compiled kernel.
        plans_built: Kernel structures met for the first time.
        kernels_compiled: Kernels compiled, rather than found in a cache.
        folds: Convolutions that took in the norm or the constants after them.
        python_calls: Ops that reached Python.
        queued: Kernel launches and library calls that were left to the launch thread.
        waits: Times that the program waited for the launch thread.
    """

    hidden_convs: int = 0
    restores: int = 0
    fused_ops: int = 0
    launches: int = 0
    replays: int = 0
    plans_built: int = 0
    kernels_compiled: int = 0
    folds: int = 0
    python_calls: int = 0
    queued: int = 0
    waits: int = 0


def stats() -> Stats:
    """What eagerlayout has done since `reset_stats()`."""
    if _runtime is None:
        return Stats()
    return Stats(kernels_compiled=_runtime.kernels.compiled, **_runtime.extension.counters(False))


def reset_stats() -> None:
    """Sets the counters of `stats()` to zero."""
    if _runtime is not None:
        _runtime.extension.counters(True)
        _runtime.kernels.reset_count()


def wait_for_kernels() -> None:
    """Waits until every kernel that the program has needed so far is compiled."""
    if _runtime is not None:
        _runtime.kernels.wait()
