"""Runs a job from its first step, with no kernels cached: against the clock, or counting compilations."""

import os
import random
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from bench.dynamic.jobs import RACES, SWEEPS
from bench.harness.timing import Run, synchronize
from bench.harness.trial import GIB, Record, Trial
from bench.harness.variants import VARIANTS
from bench.models.step import SEED, Step, default_dtype

CACHE_VARIABLES = ("EAGERLAYOUT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


@dataclass
class _JobTrial(Trial):
    """Needs a process of its own, since it redirects the caches and relies on nothing being warm."""

    job: str
    variant: str
    small: bool
    steps: int
    time_limit_s: float
    scratch: Path

    @property
    def subject(self) -> str:
        return f"{self.job} {self.variant}"

    def identity(self) -> Record:
        return {"job": self.job, "variant": self.variant}

    def load(self) -> Record:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        if self.variant == "eagerlayout":
            _copy_extension(folder)
        os.environ.update(dict.fromkeys(CACHE_VARIABLES, str(folder)))
        self._variant = VARIANTS[self.variant]()
        job = (RACES | SWEEPS)[self.job]
        torch.manual_seed(SEED)
        with self.device:
            workload = job.build(self.small)
        self._step = Step(workload, self._variant, self.device, default_dtype(self.device), training=True)
        self._batches = job.batches(random.Random(SEED), self.small)
        return {}

    def _steps(self) -> Iterator[Run]:
        """The steps to run, until they are done or the time is up."""
        deadline = time.perf_counter() + self.time_limit_s
        for _ in range(self.steps):
            with self.device:
                batch = next(self._batches, None)
            if batch is None:
                return
            yield partial(self._step, batch)
            if time.perf_counter() > deadline:
                return


@dataclass
class RaceTrial(_JobTrial):
    def measure(self) -> Record:
        elapsed_s = []

        def race() -> None:
            start = time.perf_counter()
            for step in self._steps():
                step()
                elapsed_s.append(time.perf_counter() - start)
            synchronize(self.device)
            elapsed_s[-1] = time.perf_counter() - start

        counters = self._variant.count(race)
        return {**counters, "elapsed_s": [round(seconds, 4) for seconds in elapsed_s]}


@dataclass
class SweepTrial(_JobTrial):
    def expected_bytes(self) -> int:
        return 16 * GIB

    def prepare(self) -> Record:
        """Nothing is timed, so the sweeps run side by side."""
        # Counting waits for the compiler, so each kernel is charged to the step that asked for it.
        counters = [self._variant.count(step)["counters"] for step in self._steps()]
        return {name: [step[name] for step in counters] for name in ("kernels_compiled", "plans_built")}


def _copy_extension(cache_root: Path) -> None:
    """Saves building the extension again for a cache that is to start without kernels."""
    from eagerlayout.config import cache

    for folder in cache.existing("native"):
        shutil.copytree(folder, cache_root / "native", dirs_exist_ok=True)
