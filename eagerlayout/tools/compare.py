"""`compare()`: times a step as stock eager and under eagerlayout, in turn."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import time
from collections.abc import Callable, Iterator

import torch
from typing_extensions import Unpack

from ..config.settings import Options
from ..runtime import process, process_switch, scope
from . import gpu_use
from .comparison import Comparison, Measurement

Step = Callable[[], object]

# An optimizer's first step differs from the rest, and each kernel that is compiled can reveal further ones.
WARM_UP_STEPS = 6
# Without the best and the worst, nine rounds span the median with a probability of 96%.
ROUNDS = 9
TURN_SECONDS = 0.2
# Ranks that took different numbers of steps would hang in their collectives, so theirs depends on no clock.
STEPS_IN_A_GROUP = 3
MAX_PROFILED_STEPS = 3


def compare(step: Step, /, *, steps: int | None = None, **options: Unpack[Options]) -> Comparison:
    """Times `step()` as stock eager and under eagerlayout, prints the outcome, and returns it.

    It calls `step` at least 50 times, with all its effects: a training step trains the model. The stock side
    overrides every way of turning eagerlayout on, even a block within the step.

    Args:
        step: Runs one iteration and returns its loss or output. A result that it drops may never be computed.
        steps: How many calls are timed in each of a side's nine turns. By default they fill 0.2 s.
        options: As for `enable()`.

    Raises:
        RuntimeError: If eagerlayout cannot run, or `torch.profiler` is running.
    """
    _check(step, steps, options)
    stock, ours = _Side(step, None), _Side(step, options)
    has_run_before = _has_optimised(process.Stats(), process.stats())
    print("eagerlayout.compare: running the step at least 50 times, with all its effects", flush=True)

    # Stock eager goes first, so that its peak has none of the weights that eagerlayout keeps.
    stock_peak, our_peak = stock.warm_up(), ours.warm_up()
    if steps is None:
        steps = _steps_for(stock, ours)
    before = process.stats()
    for index in range(ROUNDS):
        for side in (ours, stock) if index % 2 else (stock, ours):
            side.seconds.append(side.time(steps))
    after = process.stats()
    # Last, since launches stay slower once the profiler has run.
    stock_busy, our_busy = (side.gpu_seconds(min(steps, MAX_PROFILED_STEPS)) for side in (stock, ours))

    notes = _notes(before, after, ours.returns_nothing)
    if has_run_before and stock_peak is not None:
        notes.append("Stock eager's peak includes any weights that eagerlayout had cached before this call.")
    comparison = Comparison(
        Measurement(tuple(stock.seconds), stock_peak, stock_busy),
        Measurement(tuple(ours.seconds), our_peak, our_busy),
        stock.calls + ours.calls,
        tuple(notes),
    )
    print(comparison, flush=True)
    return comparison


def _check(step: Step, steps: int | None, options: Options) -> None:
    if not callable(step) or isinstance(step, torch.nn.Module):
        raise TypeError(
            f"eagerlayout: compare() takes a function with no arguments, such as `lambda: model(x)`, "
            f"but got {type(step).__name__}"
        )
    if steps is not None and (not isinstance(steps, int) or steps < 1):
        raise ValueError(f"eagerlayout: steps must be a positive integer, but got {steps!r}")
    if torch.autograd._profiler_enabled():
        raise RuntimeError("eagerlayout: compare() cannot time a step while torch.profiler is running")
    with scope.Scope(scope.checked_options(True, options)):
        if not scope.is_enabled():
            raise RuntimeError(f"eagerlayout is off, so there is nothing to compare: {process.why_off()}")


@dataclasses.dataclass
class _Side:
    step: Step
    # None for stock eager.
    options: Options | None
    # For a step, in each turn.
    seconds: list[float] = dataclasses.field(default_factory=list)
    calls: int = 0
    returns_nothing: bool = False

    def warm_up(self) -> int | None:
        """Returns a warm step's peak of GPU memory."""
        gc.collect()
        with self._entered():
            for _ in range(WARM_UP_STEPS):
                self._call()
                process.wait_for_kernels()
            return gpu_use.peak_bytes(self._call)

    def time(self, steps: int) -> float:
        with self._entered():
            # Changing sides costs once: tensors go back to eager's layout, or weights are cached again.
            self._call()
            gpus = gpu_use.devices()
            gpu_use.synchronise(gpus)
            start = time.perf_counter()
            for _ in range(steps):
                self._call()
            gpu_use.synchronise(gpus)
            return (time.perf_counter() - start) / steps

    def gpu_seconds(self, steps: int) -> float | None:
        if not gpu_use.devices():
            return None
        with self._entered():
            self._call()
            return gpu_use.busy_seconds(self._call, steps)

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        with process_switch.stock_eager() if self.options is None else scope.Scope(self.options):
            yield
        # Or the compilers would take cores from the other side.
        process.wait_for_kernels()

    def _call(self) -> None:
        result = self.step()
        # As if the step had a block of its own: what is pending is computed, while the result is still alive.
        if self.options is not None and (runtime := process.current()) is not None:
            runtime.extension.end_block()
        self.calls += 1
        self.returns_nothing = result is None


def _steps_for(*sides: _Side) -> int:
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
        return STEPS_IN_A_GROUP
    return max(1, round(TURN_SECONDS / max(side.time(1) for side in sides)))


def _has_optimised(before: process.Stats, after: process.Stats) -> bool:
    return any(
        getattr(after, name) != getattr(before, name) for name in ("hidden_convs", "folds", "launches")
    )


def _notes(before: process.Stats, after: process.Stats, returns_nothing: bool) -> list[str]:
    notes = []
    if not _has_optimised(before, after):
        notes.append(
            "Nothing in this step was fused, folded or given another layout. eagerlayout.explain() says why."
        )
    if after.plans_built != before.plans_built:
        notes.append(
            "The step still met new kernels while it was timed, as it does when sizes change, so a long run "
            "may gain more."
        )
    if returns_nothing:
        notes.append(
            "The step returned None. Return its loss or output: a result that is dropped may never be "
            "computed, which overstates the speed-up."
        )
    if scope.on_enable:
        notes.append("explain() or EAGERLAYOUT_LOG was recording, which understates the speed-up.")
    return notes
