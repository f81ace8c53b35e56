"""The unit of work that a pool runs."""

from dataclasses import dataclass
from typing import Any

import torch

from bench.harness.profiling import record_kernels

Record = dict[str, Any]

GIB = 2**30


@dataclass
class Trial:
    """One thing to measure. It is made in the parent and pickled to a worker, which runs its phases.

    `load` and `prepare` overlap with other trials; `measure` and `profile` have the machine to
    themselves. No phase may leave work running in the background. What the phases return is merged
    into the trial's record, after `identity()`.
    """

    device: torch.device

    @property
    def subject(self) -> str:
        """What is measured. Trials of one subject go to one worker, which has the imports they need."""
        raise NotImplementedError

    def identity(self) -> Record:
        """The fields that tell this trial's record from the others."""
        raise NotImplementedError

    def expected_bytes(self) -> int:
        """The GPU memory to set aside for `prepare`."""
        return 3 * GIB

    def load(self) -> Record:
        """Imports libraries and builds whatever takes little GPU memory."""
        return {}

    def prepare(self) -> Record:
        """Compiles and warms up."""
        return {}

    def measure(self) -> Record:
        return {}

    def start_profiler(self) -> Record:
        record_kernels(lambda: torch.ones(1, device=self.device))
        return {}

    def profile(self) -> Record:
        return {}

    def close(self) -> Record:
        """Undoes any change to the state of the process."""
        return {}
