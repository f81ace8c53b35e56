"""Compiles kernels in the background: from memory, else from disk, else in a pool of worker processes."""

from __future__ import annotations

import atexit
import os
import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from eagerlayout.codegen.source import Binary, KernelSource
from eagerlayout.compile import toolchain
from eagerlayout.compile.disk_cache import DiskCache
from eagerlayout.compile.worker_process import EXIT_SECONDS, CompileError, WorkerLost
from eagerlayout.config import cores

__all__ = ["CompileError", "Compiler", "available"]

MAX_WORKERS = 8
# An idle worker holds over 100 MB, and a new one starts in a fraction of a second.
IDLE_SECONDS = 30.0
# How many kernels are remembered in memory. The least recently submitted go first, and reload from disk.
MAX_REMEMBERED = 1024


def available() -> bool:
    """Whether Triton is installed. Does not import it."""
    return toolchain.triton_folder() is not None


def worker_limit() -> int:
    """Half of this rank's cores; at least one."""
    return max(1, min(MAX_WORKERS, cores.for_this_rank() // 2))


class Worker(Protocol):
    """Belongs to one thread. Others may only call `terminate` and `kill`, which make `compile` raise."""

    def compile(self, source: KernelSource, capability: int) -> Binary: ...

    def is_alive(self) -> bool: ...

    def terminate(self) -> None: ...

    def kill(self) -> None: ...

    def close(self) -> None: ...


class Toolchain(Protocol):
    @property
    def fingerprint(self) -> str:
        """A hash of all that decides a binary, other than the kernel's source and the capability."""

    def hire(self) -> Worker: ...


@dataclass(frozen=True)
class _Job:
    source: KernelSource
    capability: int
    future: Future[Binary]


class Compiler:
    """Safe to use from any thread. In a forked child it starts afresh, without the parent's workers."""

    def __init__(self, tools: Toolchain | None = None, max_workers: int | None = None, idle_seconds: float = IDLE_SECONDS) -> None:
        """`tools` is the installed Triton by default."""
        # How many kernels workers have built; cache hits and failures do not count.
        self.compiled = 0
        self._max_workers = max_workers or worker_limit()
        self._idle_seconds = idle_seconds
        self._toolchain: Toolchain = tools or toolchain.current()
        self._disk = DiskCache(self._toolchain.fingerprint)
        self._closed = False
        self._reset()
        _compilers.add(self)

    def _reset(self) -> None:
        # Guards the fields below, `compiled` and `_closed`. No future is resolved while it is held.
        self._changed = threading.Condition()
        self._futures: OrderedDict[tuple[str, int], Future[Binary]] = OrderedDict()
        # While this is not empty, at least one thread is serving.
        self._queue: deque[_Job] = deque()
        # Each serving thread drives at most one worker; `_busy` of them hold a job.
        self._serving = 0
        self._busy = 0
        self._workers: set[Worker] = set()
        self._threads: list[threading.Thread] = []

    def submit(self, source: KernelSource, capability: int = 0) -> Future[Binary]:
        """The kernel for a GPU's compute capability, such as 90. A cached one is done on return.

        Every failure is a `CompileError` on the future. Callers share futures, so none can be cancelled.
        """
        key = (source.digest, capability)
        with self._changed:
            if key in self._futures:
                self._futures.move_to_end(key)
                return self._futures[key]

        future: Future[Binary] = Future()
        future.set_running_or_notify_cancel()
        if binary := self._disk.load(source, capability):
            future.set_result(binary)

        try:
            with self._changed:
                if key in self._futures:
                    return self._futures[key]
                if binary is None:
                    self._enqueue(_Job(source, capability, future))
                self._futures[key] = future
                if len(self._futures) > MAX_REMEMBERED:
                    self._futures.popitem(last=False)
        except CompileError as error:
            future.set_exception(error)
        return future

    def close(self) -> None:
        """Stops the workers, and fails what is unfinished. Runs by itself at exit."""
        with self._changed:
            self._closed = True
            abandoned = list(self._queue)
            self._queue.clear()
            for worker in self._workers:
                worker.terminate()
            threads = list(self._threads)
            self._changed.notify_all()
        for job in abandoned:
            job.future.set_exception(_closed_error(job))
        deadline = time.monotonic() + EXIT_SECONDS
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))
        with self._changed:
            for worker in self._workers:
                worker.kill()

    def _enqueue(self, job: _Job) -> None:
        if self._closed:
            raise _closed_error(job)
        if self._serving < min(self._max_workers, self._busy + len(self._queue) + 1):
            if self._start_thread("eagerlayout-compile", self._serve):
                self._serving += 1
            elif not self._serving:
                raise CompileError(f"could not start a thread to compile {job.source.name}")
        self._queue.append(job)
        self._changed.notify()

    def _start_thread(self, name: str, target: Callable[[], None]) -> bool:
        thread = threading.Thread(target=target, name=name, daemon=True)
        try:
            thread.start()
        except RuntimeError:
            return False
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        return True

    def _serve(self) -> None:
        worker: Worker | None = None
        while job := self._take():
            outcome: Binary | CompileError | None
            try:
                # Another rank may have built the kernel while the job was queued.
                outcome = self._disk.load(job.source, job.capability)
                if outcome is None:
                    if worker is None or not worker.is_alive():
                        self._retire(worker)
                        worker = self._hire()
                    outcome = self._compile(job, worker)
            except CompileError as error:
                outcome = error
            except Exception as error:
                outcome = WorkerLost(f"could not compile {job.source.name}: {error!r}")
                self._retire(worker)
                worker = None
            self._finish(job, outcome)
        self._retire(worker)

    def _take(self) -> _Job | None:
        """The next job; or None, after which the calling thread no longer counts as serving."""
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed, self._idle_seconds)
            if not self._queue:
                self._serving -= 1
                return None
            self._busy += 1
            return self._queue.popleft()

    def _hire(self) -> Worker:
        worker = self._toolchain.hire()
        with self._changed:
            self._workers.add(worker)
            if self._closed:
                worker.terminate()
        return worker

    def _retire(self, worker: Worker | None) -> None:
        if worker is not None:
            worker.close()
            with self._changed:
                self._workers.discard(worker)

    def _compile(self, job: _Job, worker: Worker) -> Binary:
        binary = worker.compile(job.source, job.capability)
        self._disk.store(job.source, job.capability, binary)
        with self._changed:
            self.compiled += 1
        return binary

    def _finish(self, job: _Job, outcome: Binary | CompileError) -> None:
        def resolve() -> None:
            if isinstance(outcome, Binary):
                job.future.set_result(outcome)
            else:
                job.future.set_exception(_closed_error(job) if self._closed else outcome)

        with self._changed:
            self._busy -= 1
            if isinstance(outcome, WorkerLost):
                self._futures.pop((job.source.digest, job.capability), None)
            # Done-callbacks get a thread of their own, so that they may wait for another kernel.
            handed_over = not self._closed and self._start_thread("eagerlayout-compiled", resolve)
        if not handed_over:
            resolve()


def _closed_error(job: _Job) -> CompileError:
    return CompileError(f"the compiler was closed before {job.source.name} was compiled")


_compilers: weakref.WeakSet[Compiler] = weakref.WeakSet()


def _close_all() -> None:
    for compiler in list(_compilers):
        compiler.close()


def _reset_all() -> None:
    for compiler in _compilers:
        compiler._reset()


atexit.register(_close_all)
os.register_at_fork(after_in_child=_reset_all)
