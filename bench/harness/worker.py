"""A process that runs the phases of one trial at a time, so that a crash or a hang costs only that trial."""

import faulthandler
import gc
import multiprocessing
import os
import signal
import traceback
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

import torch

from bench.harness.trial import Record, Trial

EXIT_GRACE_S = 10
MAX_FAILURE_CHARS = 300


@dataclass
class Reply:
    record: Record = field(default_factory=dict)
    failure: str | None = None
    held_bytes: int = 0
    # Set even if the phase recovered: cuDNN answers a refused workspace by caching a slower algorithm.
    ran_out_of_memory: bool = False


class Worker:
    """The parent's handle. The process starts on demand, and is replaced after any failure."""

    def __init__(self) -> None:
        self._running: tuple[BaseProcess, Connection] | None = None

    def run(self, phase: str, trial: Trial, timeout_s: float) -> Reply:
        process, connection = self._running or self._start()
        try:
            connection.send((phase, trial if phase == "load" else None))
            if connection.poll(timeout_s):
                reply: Reply = connection.recv()
            else:
                _dump_stacks(process)
                reply = Reply(failure=f"no answer in {timeout_s:g} s")
        except (EOFError, OSError):
            process.join(EXIT_GRACE_S)
            reply = Reply(failure=f"the worker died with exit code {process.exitcode}")
        if reply.failure:
            # A CUDA error is sticky, and a failed trial may still be compiling.
            self.kill()
        return reply

    def stop(self) -> None:
        if running := self._running:
            process, connection = running
            connection.close()
            process.join(EXIT_GRACE_S)
        self.kill()

    def kill(self) -> None:
        running, self._running = self._running, None
        if running:
            process, _ = running
            process.kill()
            process.join()

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs,))
        process.start()
        theirs.close()
        self._running = (process, ours)
        return self._running


def _dump_stacks(process: BaseProcess) -> None:
    if process.pid is not None and process.is_alive():
        os.kill(process.pid, signal.SIGUSR1)
        process.join(0.5)


def _serve(connection: Connection) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    trial: Trial
    while True:
        try:
            phase, new_trial = connection.recv()
        except EOFError:
            return
        if new_trial is not None:
            trial = new_trial
        connection.send(_run_phase(trial, phase))


def _run_phase(trial: Trial, phase: str) -> Reply:
    try:
        if phase == "load":
            # Creates the CUDA context, whose memory must be taken before the pool divides what is left.
            torch.zeros(1, device=trial.device)
        refused_before = _refused_allocations()
        reply = Reply(getattr(trial, phase)())
        if phase == "close":
            vars(trial).clear()
            gc.collect()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            if phase == "close":
                # Otherwise only the first trial in a process would be charged for them.
                torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
            reply.held_bytes = torch.cuda.memory_reserved()
            reply.ran_out_of_memory = _refused_allocations() > refused_before
        return reply
    except Exception as error:
        traceback.print_exc()
        summary = " ".join(f"{type(error).__name__}: {error}".split())
        return Reply(failure=summary[:MAX_FAILURE_CHARS], ran_out_of_memory="out of memory" in summary)


def _refused_allocations() -> int:
    return torch.cuda.memory_stats().get("num_ooms", 0) if torch.cuda.is_initialized() else 0
