"""The parent's handle on one compile worker."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading

from eagerlayout.codegen.source import Binary, KernelSource
from eagerlayout.compile import worker

# How long a worker may take to clean up after itself before it is killed.
EXIT_SECONDS = 2.0
# How much of a worker's latest output an error quotes.
_LOG_TAIL_BYTES = 4096


class CompileError(RuntimeError):
    """A kernel could not be compiled."""


class WorkerLost(CompileError):
    """The worker failed, not the kernel: another try may succeed."""


# The workers whose pipes are open in this process. A worker exits when its request pipe closes, so a forked
# child must close its copies. Pipes open and close only under the lock, which `fork` holds too.
_open_workers: set[WorkerProcess] = set()
pipes_lock = threading.RLock()


class WorkerProcess:
    """A `pool.Worker` that keeps one process, with Triton imported."""

    def __init__(self, environment: dict[str, str]) -> None:
        # A child inherits the mask, which shields it from Ctrl-C until it can ignore that itself.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            with pipes_lock:
                self._spawn(environment)
                _open_workers.add(self)
        except (OSError, ValueError) as error:
            raise WorkerLost(f"could not start a compile worker: {error}") from error
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _spawn(self, environment: dict[str, str]) -> None:
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            self._log = ours.enter_context(tempfile.TemporaryFile("a+b", buffering=0))
            # Not stdin and stdout, to which Triton or a `sitecustomize` may print.
            their_requests, self._requests = _pipe(reader=theirs, writer=ours)
            self._replies, their_replies = _pipe(reader=ours, writer=theirs)
            descriptors = (their_requests, their_replies)
            self._process = subprocess.Popen(
                [sys.executable, worker.__file__, *map(str, descriptors), *map(str, sys.path)],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._log,
                pass_fds=descriptors,
            )
            self._files = ours.pop_all()

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def compile(self, source: KernelSource, capability: int) -> Binary:
        log_start = os.fstat(self._log.fileno()).st_size
        try:
            worker.write_message(self._requests, {"capability": capability}, source.to_json())
            fields, cubin = worker.read_message(self._replies)
        except (EOFError, OSError):
            self._reap()
            raise WorkerLost(
                f"the worker compiling {source.name} ended with status {self._process.returncode}\n"
                + self._read_log(0)
            ) from None
        if "error" in fields:
            raise CompileError(
                f"could not compile {source.name}: {fields['error']}{self._read_log(log_start)}"
            )
        return Binary(code=cubin, **fields)

    def terminate(self) -> None:
        """Ends the process, so that a `compile` in progress raises."""
        self._process.terminate()

    def kill(self) -> None:
        """Like `terminate`, for a worker that is stuck: it gets no chance to clean up."""
        self._process.kill()

    def close(self) -> None:
        with pipes_lock:
            self._close_files()
        self._reap()

    def _close_files(self) -> None:
        _open_workers.discard(self)
        self._files.close()

    def _reap(self) -> None:
        try:
            self._process.wait(EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self.kill()
            self._process.wait()

    def _read_log(self, start: int) -> str:
        start = max(start, os.fstat(self._log.fileno()).st_size - _LOG_TAIL_BYTES)
        return os.pread(self._log.fileno(), _LOG_TAIL_BYTES, start).decode(errors="replace")


def _pipe(reader: contextlib.ExitStack, writer: contextlib.ExitStack) -> tuple[int, int]:
    """A pipe whose two ends close with the given stacks."""
    read_end, write_end = os.pipe()
    reader.callback(os.close, read_end)
    writer.callback(os.close, write_end)
    return read_end, write_end


def _disown_workers() -> None:
    for process in list(_open_workers):
        process._close_files()
        # `Popen` neither signals nor warns about a process that it believes to have ended.
        process._process.returncode = 0
    pipes_lock.release()


os.register_at_fork(
    before=pipes_lock.acquire, after_in_parent=pipes_lock.release, after_in_child=_disown_workers
)
