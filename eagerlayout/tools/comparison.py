"""What `compare()` measured, and what follows from it."""

from __future__ import annotations

import statistics
from dataclasses import dataclass
from typing import Literal

# A GPU that never waits for the host still idles between kernels, for a tenth of a step of short ones.
GPU_BOUND_SHARE = 0.85

_LIMITS = {"gpu": "the GPU", "host": "the host", None: "-"}


@dataclass(frozen=True)
class Measurement:
    """One side of a comparison.

    Attributes:
        rounds: The seconds that a step took in each round.
        peak_bytes: The peak of `torch.cuda.memory_allocated()` in a warm step. None with no GPU in use.
        gpu_seconds: For how long a GPU was busy in a step. None if no GPU work was seen.
    """

    rounds: tuple[float, ...]
    peak_bytes: int | None
    gpu_seconds: float | None

    @property
    def seconds(self) -> float:
        """For a step, in the median round."""
        return statistics.median(self.rounds)

    @property
    def limit(self) -> Literal["gpu", "host"] | None:
        """What the step waits for. None if no GPU work was seen."""
        if self.gpu_seconds is None:
            return None
        return "gpu" if self.gpu_seconds >= GPU_BOUND_SHARE * self.seconds else "host"


@dataclass(frozen=True, repr=False)
class Comparison:
    """Its `str` is what `compare()` prints.

    Attributes:
        calls: How many times the step ran.
        notes: In plain words, what to bear in mind.
    """

    stock: Measurement
    eagerlayout: Measurement
    calls: int
    notes: tuple[str, ...]

    @property
    def speedup(self) -> float:
        """The median, over the rounds, of stock eager's time over eagerlayout's."""
        return statistics.median(self._ratios())

    @property
    def spread(self) -> tuple[float, float]:
        """The range of the speed-up over the rounds, without the best and the worst."""
        ratios = self._ratios()
        return ratios[1], ratios[-2]

    def _ratios(self) -> list[float]:
        return sorted(a / b for a, b in zip(self.stock.rounds, self.eagerlayout.rounds, strict=True))

    # Short, since a notebook shows it below what was printed.
    def __repr__(self) -> str:
        return f"<Comparison: {self.speedup:.2f}x>"

    def __str__(self) -> str:
        low, high = self.spread
        verdict = "faster" if low > 1 else "slower" if high < 1 else "no clear difference"
        rounds = len(self.stock.rounds)
        headline = (
            f"Speed-up: {self.speedup:.2f}x, {verdict} ({low:.2f}x to {high:.2f}x in {rounds - 2} of "
            f"{rounds} rounds; the step ran {self.calls} times)"
        )
        return "\n".join([*self._table(), headline, self._advice(), *self.notes])

    def _table(self) -> list[str]:
        rows = [["", "step", "peak memory", "GPU busy", "limit"]]
        rows += [["stock eager", *_cells(self.stock)], ["eagerlayout", *_cells(self.eagerlayout)]]
        columns = [column for column in zip(*rows, strict=True) if set(column[1:]) != {"-"}]
        aligned = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
        return ["  ".join(row) for row in zip(*aligned, strict=True)]

    def _advice(self) -> str:
        if self.eagerlayout.limit == "gpu":
            return "The GPU is the limit. eagerlayout.explain() lists the work that is not fused."
        if self.eagerlayout.limit == "host":
            return (
                "The host is the limit: the GPU waits for Python, for data, or after calls such as .item(). "
                "A larger batch, or fewer such calls, would gain more."
            )
        if self.eagerlayout.peak_bytes is None:
            return "The step ran on the CPU, where peak memory is not measured."
        return "The profiler saw no GPU work: the step runs on the CPU, or another tool is tracing the GPU."


def _cells(side: Measurement) -> list[str]:
    milliseconds = side.seconds * 1e3
    return [
        f"{milliseconds:.{3 if milliseconds < 1 else 2}f} ms",
        "-" if side.peak_bytes is None else f"{side.peak_bytes / 2**20:,.0f} MiB",
        # The two times come from different steps, so the share can come out above one.
        "-" if side.gpu_seconds is None else f"{min(1, side.gpu_seconds / side.seconds):.0%}",
        _LIMITS[side.limit],
    ]
