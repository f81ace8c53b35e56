"""Runs trials on many workers: they prepare together, and are then timed in turn while the rest sit idle."""

import math
import os
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import torch

from bench.harness.trial import Record, Trial
from bench.harness.worker import Worker

# The rest is for allocator fragmentation, and for the kernels that libraries load on first use.
USABLE_MEMORY_FRACTION = 0.9
MIN_COMPILE_THREADS = 4


@dataclass(eq=False)
class _Entry:
    """A trial on its way through a worker."""

    trial: Trial
    worker: Worker
    timeout_s: float
    record: Record
    claimed_bytes: int = 0
    ran_out_of_memory: bool = False

    @property
    def failed(self) -> bool:
        return "failure" in self.record

    def run(self, phase: str) -> None:
        if self.failed:
            return
        reply = self.worker.run(phase, self.trial, self.timeout_s)
        self.record.update(reply.record)
        self.claimed_bytes = reply.held_bytes
        self.ran_out_of_memory |= reply.ran_out_of_memory
        if reply.failure:
            self.record["failure"] = f"{phase}: {reply.failure}"


class Pool:
    def __init__(
        self, device: torch.device, size: int, *, profile: bool = False, fresh_processes: bool = False
    ) -> None:
        self._device = device
        self._profile = profile
        # The profiler stays attached to a process and slows its launches, so nothing is timed there again.
        self._fresh_processes = fresh_processes or profile
        self._workers = [Worker() for _ in range(size)]
        self._worker_of_subject: dict[str, Worker] = {}
        self._threads = ThreadPoolExecutor(size)
        self._started = time.monotonic()

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None:
            for worker in self._workers:
                worker.kill()
        list(self._threads.map(Worker.stop, self._workers))
        self._threads.shutdown()

    def run(self, trials: Iterable[Trial], timeout_s: float) -> Iterator[Record]:
        """Yields each trial's record when it is complete. A trial that went wrong has a `failure` field."""
        queues: dict[Worker, list[Trial]] = {}
        for trial in trials:
            next_worker = self._workers[len(self._worker_of_subject) % len(self._workers)]
            worker = self._worker_of_subject.setdefault(trial.subject, next_worker)
            queues.setdefault(worker, []).append(trial)
        while wave := {worker: queue.pop(0) for worker, queue in queues.items() if queue}:
            crowded_out = []
            for entry in self._run_wave(wave, timeout_s):
                if entry.ran_out_of_memory and len(wave) > 1:
                    crowded_out.append(entry)
                else:
                    yield entry.record
            for entry in crowded_out:
                self._log(f"{entry.trial.subject} ran out of memory; repeating it alone")
                entry.worker.stop()
                for repeat in self._run_wave({entry.worker: entry.trial}, timeout_s):
                    yield repeat.record

    def _run_wave(self, wave: dict[Worker, Trial], timeout_s: float) -> Iterator[_Entry]:
        waiting = [_Entry(trial, worker, timeout_s, trial.identity()) for worker, trial in wave.items()]
        self._run_together("load", waiting)
        self._log(f"loaded {len(waiting)}")
        while waiting:
            ready = self._prepare_while_memory_lasts(waiting)
            waiting = [entry for entry in waiting if entry not in ready]
            self._log(f"prepared {len(ready)}")
            for entry in ready:
                entry.run("measure")
                if not self._profile:
                    yield entry
            if self._profile:
                # A process's first profile takes seconds to set up, so all take one together and discard it.
                self._run_together("start_profiler", ready)
                for entry in ready:
                    entry.run("profile")
                    yield entry
            self._log(f"measured {len(ready)}")
            self._run_together("close", ready)
            if self._fresh_processes:
                list(self._threads.map(lambda entry: entry.worker.stop(), ready))

    def _prepare_while_memory_lasts(self, waiting: list[_Entry]) -> list[_Entry]:
        """Prepares all the entries, unless those already prepared (CUDA graphs, say) keep too much memory."""
        budget = self._memory_budget(waiting)
        admitted: list[_Entry] = []
        running: set[Future[None]] = set()
        while True:
            for entry in waiting:
                if entry in admitted:
                    continue
                needed = 0 if entry.failed else entry.trial.expected_bytes()
                claimed = sum(other.claimed_bytes for other in waiting if other is not entry)
                if not admitted or claimed + needed <= budget:
                    entry.claimed_bytes = needed
                    admitted.append(entry)
                    running.add(self._threads.submit(entry.run, "prepare"))
            if not running:
                return [entry for entry in waiting if entry in admitted]
            done, running = wait(running, return_when=FIRST_COMPLETED)
            for future in done:
                future.result()

    def _memory_budget(self, entries: list[_Entry]) -> float:
        if self._device.type != "cuda":
            return math.inf
        free_bytes, _ = torch.cuda.mem_get_info()
        return USABLE_MEMORY_FRACTION * (free_bytes + sum(entry.claimed_bytes for entry in entries))

    def _run_together(self, phase: str, entries: list[_Entry]) -> None:
        list(self._threads.map(lambda entry: entry.run(phase), entries))

    def _log(self, message: str) -> None:
        print(f"[{time.monotonic() - self._started:5.0f} s] {message}", file=sys.stderr, flush=True)


def share_compile_threads(workers: int) -> None:
    """For workers that compile at once: each would start a process per core, and exhaust host memory."""
    cores = os.cpu_count() or 1
    share = max(cores // workers, min(cores, MIN_COMPILE_THREADS))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(share))
