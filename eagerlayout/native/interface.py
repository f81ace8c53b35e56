"""The types of what crosses between Python and the extension. csrc/module.cpp has the other side."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from ..config.limits import Limits
from ..config.targets import Backend, Tiling

OpName = tuple[str, str]


class KernelSlot(Protocol):
    """An entry in C++'s kernel cache that has no compiled kernel yet. `key` encodes its structure."""

    key: list[int]
    device: torch.device
    # A `Backend`.
    backend: int

    def install(self, kernel: object | None) -> None:
        """From now on C++ launches `kernel`. With None, it falls back to ATen for good."""


class Host(Protocol):
    """What the extension calls. It may hold its lock meanwhile."""

    def compile_now(self, slot: KernelSlot) -> None: ...

    def check_kernels(self) -> bool: ...

    def report(self, kind: str, op: str, detail: str, size: int) -> None: ...

    def report_unfused(self, name: str, overload: str, reason: str, arguments: int, results: int) -> None:
        """An op ran its own kernel. `arguments` and `results` are their sizes in bytes."""

    def report_uncovered(
        self, name: str, overload: str, thread: int, in_backward: bool, count: int, size: int
    ) -> None: ...


class Extension(Protocol):
    def start(
        self, host: Host, set_eval_frame: Callable[[Any], Any], limits: Limits, gpu: Tiling, cpu: Tiling
    ) -> None: ...

    def add_policy(
        self,
        mode: object,
        rules: object,
        force: bool,
        cpu_backend: Backend,
        cuda_backend: Backend,
        has_launch_thread: bool,
        exact_mode: object | None,
    ) -> None: ...

    def register_kernels(self) -> None: ...

    def backend_name(self, backend: int) -> str: ...

    def forget_rules(self) -> None: ...

    def make_primitive(
        self,
        id: int,
        op: OpName,
        in_place: OpName | None,
        out: OpName | None,
        arguments: Sequence[tuple[int, int, object]],
        dtype: torch.dtype,
        scalar_types: Sequence[torch.dtype],
        affine_inputs: int,
        addends: Sequence[int],
        role: int,
        result: int,
    ) -> object: ...

    def Kernel(
        self,
        *,
        name: str,
        cubin: bytes,
        interpreter: Callable[[tuple[int, int], list[int]], None] | None,
        warps: int,
        shared_bytes: int,
        extra_pointers: int,
        x_block: int,
        r_block: int,
        programs_per_multiprocessor: int,
        sums_rows: bool,
        partials: int,
        reads_table: bool,
        ops: int,
        parameters: int,
    ) -> object: ...

    def load_cpu_kernel(self, library: str, name: str, ops: int, parameters: int) -> object:
        """The library's path must be one that this process has not loaded before."""

    def wait_for_queued_slots(self, milliseconds: int) -> None: ...

    def take_queued_slots(self) -> list[KernelSlot]: ...

    def make_switch(self, mode: object, choose: Callable[[], object]) -> None:
        """Makes `mode` stand for the mode that `choose` returns, or for itself if that is None."""

    def forget_choices(self) -> None: ...

    def in_generator(self) -> bool:
        """Whether a generator or a coroutine is running on this thread."""

    def skip_op(self, mode: object, name: str, overload: str) -> None: ...

    def push_mode(self, mode: object) -> None: ...

    def pop_mode(self) -> bool:
        """Takes our mode off the stack if it is alone there, and says whether it was."""

    def end_block(self) -> None: ...

    def flush(self, reason: str) -> None: ...

    def drain(self, reason: str) -> None:
        """Waits until the launch threads have issued every queued command."""

    def has_launch_threads(self) -> bool: ...

    def launch_thread_ids(self) -> list[int]:
        """The 32-bit numbers by which a GPU trace may name a launch thread."""

    def begin_profile(self, push: int, pop: int) -> None:
        """Takes the addresses of CUPTI's functions for correlation ids, or zeros."""

    def end_profile(self) -> None: ...

    def set_launches_inline(self, on: bool) -> None: ...

    def test_launch_thread(self, on_cpu: bool, delay_microseconds: int) -> None:
        """For tests: gives the CPU a launch thread too, and has the threads sleep before each command."""

    def sweep(self) -> None: ...

    def on_collection(self, phase: str, info: dict[str, int]) -> None: ...

    def escape(self, tensor: torch.Tensor, reason: str) -> None: ...

    def before_tensor_address(self, tensor: torch.Tensor, is_kept: bool) -> None: ...

    def before_storage_address(self, storage_impl: int, is_kept: bool) -> None: ...

    def before_synchronisation(self, stream_id: int, device_index: int, host_waits: bool) -> None: ...

    def before_device_synchronisation(self) -> None: ...

    def before_stream_waits(self, stream_id: int, device_index: int) -> None: ...

    def before_side_stream(self) -> None: ...

    def set_shared(self, stream_id: int, device_index: int, is_shared: bool) -> None:
        """Says whether another library has the stream's handle."""

    def before_capture(self) -> None: ...

    def begin_capture(self) -> int:
        """Returns the identity of the capture that has just begun on the current stream."""

    def end_capture(self, capture: int) -> object:
        """Returns what must live as long as the graph."""

    def before_replay(self) -> None: ...

    def before_graph_handle(self) -> None: ...

    def before_dlpack_table(self) -> None: ...

    def trust_libraries_in(self, folder: str) -> None:
        """Declares that they use a tensor's address only inside their own ops."""

    def end_forward_pass(self) -> None: ...

    def suspend(self, reason: str) -> None:
        """Makes every tensor plain, and runs everything as stock eager until `resume`. Calls nest."""

    def resume(self) -> None: ...

    def flush_all_threads(self, reason: str) -> None: ...

    def note_kernels_may_have_changed(self) -> None: ...

    def distrust_earlier_nodes(self) -> None: ...

    def set_masked_forwards(self, threads: dict[Any, int]) -> None: ...

    def run_backward(self, engine: Callable[..., object], /, *args: object, **kwargs: object) -> object: ...

    def counters(self, reset: bool) -> dict[str, int]: ...

    def count_listed_as_pending(self) -> int:
        """How many tensors the next flush will look at."""

    def arena_bytes(self) -> int:
        """The peak size of the arena for nodes and `LazyStorage`s, which malloc does not count."""

    def count_python_call(self) -> None: ...

    def set_reporting(self, on: bool) -> None: ...

    def report_uncovered_ops(self) -> None:
        """Reports the ops that have run outside every block since the last call, while reporting was on."""

    def set_verifying(self, on: bool) -> None: ...

    def set_inside_check(self, on: bool) -> bool: ...

    def state_of(self, tensor: torch.Tensor) -> str:
        """One of "plain", "pending", "hidden" and "stored" (lazy, in eager's layout)."""

    def reference_to(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        """For tests: keeps a lazy tensor's node alive, but is no use of it. A call computes the node."""

    def peek(self, tensor: torch.Tensor) -> torch.Tensor:
        """The value that the runtime would compute now, to be read only. `tensor` stays as it is."""
