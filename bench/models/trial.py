"""Measures one model, in one mode, under one variant."""

import time
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import nn

from bench.harness import accuracy, profiling, timing
from bench.harness.trial import GIB, Record, Trial
from bench.harness.variants import VARIANTS, Variant
from bench.models.step import SEED, Step
from bench.models.suites import find_model

# What to set aside before eager's peak is known: about that of the largest model in the main suite.
ASSUMED_PEAK_BYTES = {"train": 12 * GIB, "infer": 3 * GIB}


@dataclass(frozen=True)
class Case:
    model: str
    mode: str
    dtype: str
    batch: int

    @classmethod
    def of(cls, record: Record) -> "Case":
        return cls(record["model"], record["mode"], record["dtype"], record["batch"])

    def supports(self, variant: str) -> bool:
        if VARIANTS[variant].inference_only and self.mode != "infer":
            return False
        return find_model(self.model).has_convolutions or not VARIANTS[variant].needs_convolutions

    def warm_step(self, variant: Variant, device: torch.device, small: bool) -> Step:
        with device:
            workload = find_model(self.model).build(self.batch, small)
        workload.model.to(device)
        step = Step(workload, variant, device, self.dtype, self.mode == "train")
        variant.warm_up(step, device)
        return step


@dataclass
class CaseTrial(Trial):
    case: Case

    @property
    def subject(self) -> str:
        return f"{self.case.model} {self.case.mode} {self.case.dtype}"

    def identity(self) -> Record:
        return asdict(self.case)

    def expected_bytes(self) -> int:
        return ASSUMED_PEAK_BYTES[self.case.mode]


@dataclass
class ModelTrial(CaseTrial):
    variant: str
    small: bool
    seconds: float
    reference: Path  # Eager's trial leaves its results here for the other variants.
    eager_peak_bytes: int | None

    def identity(self) -> Record:
        return {**super().identity(), "variant": self.variant}

    def expected_bytes(self) -> int:
        return self.eager_peak_bytes or super().expected_bytes()

    def load(self) -> Record:
        self._on_gpu = self.device.type == "cuda"
        self._training = self.case.mode == "train"
        self._leftover_bytes = torch.cuda.memory_allocated() if self._on_gpu else 0
        start = time.perf_counter()
        self._variant = VARIANTS[self.variant]()
        setup_s = time.perf_counter() - start
        torch.manual_seed(SEED)
        with self.device:
            workload = find_model(self.case.model).build(self.case.batch, self.small)
        _randomize_running_statistics(workload.model.to(self.device))
        self._step = Step(workload, self._variant, self.device, self.case.dtype, self._training)
        return {"setup_s": setup_s}

    def prepare(self) -> Record:
        model = self._step.model
        initial_state = {k: v.clone() for k, v in model.state_dict().items()} if self._training else None
        record = self._variant.warm_up(self._step, self.device)
        if initial_state is not None:
            model.load_state_dict(initial_state)
        record |= self._compare_with_eager()
        self._variant.wait()
        return record

    def measure(self) -> Record:
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        record: Record = timing.time_steps(self._step, self.device, self.seconds)
        if self._on_gpu:
            record["peak_bytes"] = self._variant.peak_bytes() - self._leftover_bytes
        return record | self._variant.count(self._step)

    def profile(self) -> Record:
        self._step()
        kernels = profiling.record_kernels(self._step)
        self._variant.wait()
        return profiling.summarize(kernels)

    def close(self) -> Record:
        self._variant.close()
        return {}

    def _compare_with_eager(self) -> Record:
        torch.manual_seed(SEED)
        outputs = accuracy.snapshot([self._step()])
        gradients = accuracy.snapshot(p.grad for p in self._step.model.parameters() if p.grad is not None)
        if self.variant == "eager":
            torch.save((outputs, gradients), self.reference)
            return {}
        if not self.reference.exists():
            return {}
        eager_outputs, eager_gradients = torch.load(self.reference)
        return {
            "output_error": accuracy.relative_error(outputs, eager_outputs),
            "gradient_error": accuracy.relative_error(gradients, eager_gradients) if self._training else None,
            "strides_match": accuracy.strides_match(outputs + gradients, eager_outputs + eager_gradients),
        }


def _randomize_running_statistics(model: nn.Module) -> None:
    """A new batch norm in eval mode is the identity, which would hide an error in folding it."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d) and module.running_mean is not None:
            assert module.running_var is not None
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.75, 1.25)
