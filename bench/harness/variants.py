"""The ways of running a program that the benchmarks compare."""

import contextlib
import dataclasses
import importlib
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from bench.harness.timing import Run, latency_ms
from bench.harness.trial import Record

MAX_SETTLING_ROUNDS = 6


class Variant:
    """Stock eager, which the other variants depart from."""

    needs_convolutions = False
    inference_only = False
    compiles_up_front = False
    captures_graphs = False

    def adapt(self, program: Any) -> Callable[..., Any]:
        """Returns what to call in place of a module or a function."""
        return program

    def adapt_input(self, value: Any) -> Any:
        return value

    def scope(self) -> contextlib.AbstractContextManager[object]:
        """Entered around each step. On leaving it, all the work behind the live results has been issued."""
        return contextlib.nullcontext()

    def warm_up(self, run: Run, device: torch.device) -> Record:
        _, first_step_ms = latency_ms(run, device)
        # An optimizer's first step differs from the rest, and CUDA graphs record on the second.
        run()
        run()
        return {"first_step_s": first_step_ms / 1e3}

    def wait(self) -> None:
        """Waits for background work."""

    def count(self, run: Run) -> Record:
        """Calls `run`, waits for background work, and returns the variant's counters if it has any."""
        run()
        return {}

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated()

    def close(self) -> None:
        """Undoes any change to the state of the process."""


class ChannelsLast(Variant):
    needs_convolutions = True

    def adapt(self, program: Any) -> Callable[..., Any]:
        return program.to(memory_format=torch.channels_last)

    def adapt_input(self, value: Any) -> Any:
        is_image = isinstance(value, torch.Tensor) and value.dim() == 4
        return value.contiguous(memory_format=torch.channels_last) if is_image else value


class Folded(ChannelsLast):
    """Channels-last, with each batch norm folded for good into the convolution before it."""

    inference_only = True

    def adapt(self, program: Any) -> Callable[..., Any]:
        from torch.fx.experimental.optimization import fuse

        folded: Any = fuse(program, inplace=True)
        # Tracing inlines a subclass of batch norm, which `fuse` then passes over in silence.
        if any(node.target is nn.functional.batch_norm for node in folded.graph.nodes):
            raise RuntimeError("torch.fx cannot fold this model's batch norms")
        return super().adapt(folded)


class Compile(Variant):
    compiles_up_front = True

    def adapt(self, program: Any) -> Callable[..., Any]:
        return torch.compile(program)

    def warm_up(self, run: Run, device: torch.device) -> Record:
        """Fails if the program ran eagerly, as one may without any error."""
        from torch._dynamo.utils import counters

        counters.clear()
        record = super().warm_up(run, device)
        if not counters["stats"]["unique_graphs"]:
            raise RuntimeError("torch.compile compiled nothing")
        return record | {
            "graphs": counters["stats"]["unique_graphs"],
            "graph_breaks": counters["graph_break"].total(),
            "cuda_graphs_skipped": counters["inductor"]["cudagraph_skips"],
        }

    def close(self) -> None:
        torch.compiler.reset()


class CompileGraphs(Compile):
    """torch.compile with CUDA graphs and, for a model in eval mode, frozen weights."""

    captures_graphs = True

    def __init__(self) -> None:
        self._settings = contextlib.ExitStack()

    def adapt(self, program: Any) -> Callable[..., Any]:
        from torch._inductor import config

        if isinstance(program, nn.Module) and not program.training:
            # Dynamo reads the global setting while it traces; `options=` would reach only Inductor.
            self._settings.enter_context(config.patch(freezing=True))
        return torch.compile(program, mode="reduce-overhead")

    def scope(self) -> contextlib.AbstractContextManager[object]:
        torch.compiler.cudagraph_mark_step_begin()
        return super().scope()

    def peak_bytes(self) -> int:
        # A replay works in its graph's private pool, which the allocator counts only as reserved.
        return torch.cuda.max_memory_reserved()

    def close(self) -> None:
        self._settings.close()
        super().close()


class EagerLayout(Variant):
    def __init__(self) -> None:
        self._runtime = importlib.import_module("eagerlayout")
        # The extension is built once for an installation, so no step is charged for it.
        with self._runtime.enable():
            pass

    def scope(self) -> contextlib.AbstractContextManager[object]:
        return self._runtime.enable()

    def warm_up(self, run: Run, device: torch.device) -> Record:
        start = time.perf_counter()
        _, first_step_ms = latency_ms(run, device)
        self.wait()
        # A newly compiled kernel can reveal further ones, so full speed is when a step plans nothing.
        for _ in range(MAX_SETTLING_ROUNDS):
            full_speed_s = time.perf_counter() - start
            if not self.count(run)["counters"]["plans_built"]:
                return {"first_step_s": first_step_ms / 1e3, "full_speed_s": full_speed_s}
        return {"first_step_s": first_step_ms / 1e3, "full_speed_s": None}

    def wait(self) -> None:
        self._runtime.wait_for_kernels()

    def count(self, run: Run) -> Record:
        self._runtime.reset_stats()
        run()
        self.wait()
        return {"counters": dataclasses.asdict(self._runtime.stats())}


VARIANTS: dict[str, type[Variant]] = {
    "eager": Variant,
    "channels_last": ChannelsLast,
    "folded": Folded,
    "eagerlayout": EagerLayout,
    "compile": Compile,
    "compile-graphs": CompileGraphs,
}
