"""Measures one job under one variant, in a process of its own."""

from dataclasses import dataclass
from pathlib import Path

import torch

from bench.harness import accuracy, profiling, timing
from bench.harness.trial import GIB, Record, Trial
from bench.harness.variants import MAX_SETTLING_ROUNDS, VARIANTS
from bench.jobs.catalog import JOBS
from bench.jobs.common import leave_group

# What to set aside before eager's peak is known.
ASSUMED_PEAK_BYTES = 16 * GIB
# Variants warm up for different numbers of steps, so all are compared on a step that follows any warm-up.
COMPARED_STEP = MAX_SETTLING_ROUNDS + 2


@dataclass
class JobTrial(Trial):
    job: str
    variant: str
    small: bool
    seconds: float
    reference: Path  # Eager's trial leaves its result here for the other variants.
    eager_peak_bytes: int | None

    @property
    def subject(self) -> str:
        return self.job

    def identity(self) -> Record:
        return {"job": self.job, "variant": self.variant}

    def expected_bytes(self) -> int:
        return self.eager_peak_bytes or ASSUMED_PEAK_BYTES

    def load(self) -> Record:
        self._variant = VARIANTS[self.variant]()
        self._step = JOBS[self.job].make_step(self._variant, self.device, self.small)
        self._steps_taken = 0
        return {}

    def prepare(self) -> Record:
        record = self._variant.warm_up(self._counted_step, self.device)
        while self._steps_taken < COMPARED_STEP - 1:
            self._counted_step()
        record |= self._compare_with_eager()
        self._variant.wait()
        return record

    def measure(self) -> Record:
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        record: Record = timing.time_steps(self._step, self.device, self.seconds)
        if on_gpu:
            # A replay works in its graph's private pool, which the allocator counts only as reserved.
            in_a_graph = JOBS[self.job].captures_graphs
            record["peak_bytes"] = (
                torch.cuda.max_memory_reserved() if in_a_graph else self._variant.peak_bytes()
            )
        return record | self._variant.count(self._step)

    def profile(self) -> Record:
        self._step()
        return profiling.summarize(profiling.record_kernels(self._step))

    def close(self) -> Record:
        leave_group()
        return {}

    def _counted_step(self) -> None:
        self._step()
        self._steps_taken += 1

    def _compare_with_eager(self) -> Record:
        result = accuracy.snapshot([self._step()])
        if self.variant == "eager":
            torch.save(result, self.reference)
        elif self.reference.exists():
            return {"output_error": accuracy.relative_error(result, torch.load(self.reference))}
        return {}
