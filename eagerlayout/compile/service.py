"""Compiles a kernel for each new `KernelSlot` from C++: in the background, or at once if the caller waits."""

from __future__ import annotations

import atexit
import contextlib
import os
import struct
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from ..codegen.cpp import loops as cpp_loops
from ..codegen.source import Binary, KernelSource
from ..codegen.triton import conv_dense, conv_depthwise, loops, multi_tensor, tuning
from ..config.limits import LIMITS
from ..config.targets import Backend
from ..ir.convolution import decode as decode_convolution
from ..ir.program import Kind, Primitive, decode
from ..native.interface import Extension, KernelSlot
from . import cpp, pool

# How long the background thread sleeps at a time, and so how long exit may wait for it.
POLL_MILLISECONDS = 100
# A caller that must wait holds the runtime's lock, so after this long it gives up and falls back to ATen.
PATIENCE_SECONDS = 120

_SLOT_FORMATS = {"fp32": "<f4x", "fp64": "<d"}


class KernelService:
    def __init__(self, extension: Extension, primitives: Sequence[Primitive]) -> None:
        # The source of every kernel made, by name.
        self.sources: dict[str, dict[str, str]] = {}
        self._extension = extension
        self._primitives = primitives
        self._compiler = pool.Compiler()
        self._cpp_compiler = pool.Compiler(tools) if (tools := cpp.find()) else None
        self._compiled_before = 0
        self._kernels: dict[object, object] = {}
        self._warned = False
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        self._stopping = False
        self._thread = threading.Thread(target=self._serve, name="eagerlayout-plans", daemon=True)
        if self._cpp_compiler or (pool.available() and torch.version.cuda is not None):
            self._thread.start()
            atexit.register(self._stop)

    def _reset(self) -> None:
        """A forked child has none of the threads that would finish what is in flight."""
        # Held from taking slots off the queue until they are in `_in_flight`, so that `wait` misses none.
        self._submitting = threading.Lock()
        self._in_flight: set[threading.Event] = set()

    @property
    def compiled(self) -> int:
        compilers = filter(None, (self._compiler, self._cpp_compiler))
        return sum(each.compiled for each in compilers) - self._compiled_before

    def reset_count(self) -> None:
        self._compiled_before += self.compiled

    def compile_now(self, slot: KernelSlot) -> None:
        if _is_interpreted(slot):
            self._submit(slot)
        else:
            _beyond_interrupts(lambda: self._submit(slot).wait(PATIENCE_SECONDS))

    def wait(self) -> None:
        _beyond_interrupts(self._submit_queued)
        for done in list(self._in_flight):
            done.wait()

    def _serve(self) -> None:
        while not self._stopping:
            self._extension.wait_for_queued_slots(POLL_MILLISECONDS)
            self._submit_queued()

    def _stop(self) -> None:
        self._stopping = True
        self._thread.join()

    def _submit_queued(self) -> None:
        with self._submitting:
            for slot in self._extension.take_queued_slots():
                if not self._stopping:
                    self._submit(slot)

    def _submit(self, slot: KernelSlot) -> threading.Event:
        done = threading.Event()

        def settle(make: Callable[[], object | None]) -> None:
            try:
                slot.install(make())
            except Exception as error:
                slot.install(None)
                self._warn(error)
            finally:
                self._in_flight.discard(done)
                done.set()

        if len(self._kernels) >= LIMITS.kernel_slots:
            settle(lambda: None)
        elif _is_interpreted(slot):
            settle(lambda: self._kernel(self._generate(slot.key, on_gpu=False), 0, None))
        else:
            self._in_flight.add(done)
            kernel: Future[object] = Future()
            kernel.add_done_callback(lambda _: settle(kernel.result))
            if slot.backend == Backend.CPP:
                self._compile_cpp(slot, kernel)
            else:
                self._compile_to_fit(slot, None, kernel)
        return done

    def _compile_cpp(self, slot: KernelSlot, kernel: Future[object]) -> None:
        def load(compiled: Future[Binary]) -> None:
            with _failing(kernel):
                if source.digest not in self._kernels:
                    with cpp.as_file(compiled.result()) as path:
                        self._kernels[source.digest] = self._extension.load_cpu_kernel(
                            path, source.name, generated.ops, generated.parameters
                        )
                    self.sources.setdefault(source.name, {})[source.digest] = source.text
                kernel.set_result(self._kernels[source.digest])

        with _failing(kernel):
            assert self._cpp_compiler is not None
            generated = cpp_loops.generate(decode(slot.key, self._primitives))
            source = generated.source
            self._cpp_compiler.submit(source).add_done_callback(load)

    def _compile_to_fit(self, slot: KernelSlot, launch: tuning.Launch | None, kernel: Future[object]) -> None:
        """Resolves `kernel`, with smaller launch settings until its shared memory fits the GPU.

        Only compiling tells how much it needs.
        """

        def check(compiled: Future[Binary]) -> None:
            with _failing(kernel):
                binary = compiled.result()
                if binary.shared_bytes <= room:
                    kernel.set_result(self._kernel(generated, capability, binary))
                elif smaller := tuning.step_down(launch or generated.launch):
                    self._compile_to_fit(slot, smaller, kernel)
                else:
                    raise ValueError(
                        f"it needs {binary.shared_bytes} bytes of shared memory, but the GPU has {room}"
                    )

        with _failing(kernel):
            gpu: Any = torch.cuda.get_device_properties(slot.device)
            capability, room = 10 * gpu.major + gpu.minor, gpu.shared_memory_per_block_optin
            generated = self._generate(slot.key, on_gpu=True, launch=launch)
            self._compiler.submit(generated.source, capability).add_done_callback(check)

    def _generate(
        self, key: Sequence[int], on_gpu: bool, launch: tuning.Launch | None = None
    ) -> loops.Generated:
        if key[0] == Kind.BATCH:
            return multi_tensor.generate(self._generate(key[1:], on_gpu, launch))
        if key[0] == Kind.CONVOLUTION:
            conv = decode_convolution(key, self._primitives)
            launch = launch or tuning.for_convolution(conv)
            return (conv_depthwise if conv.depthwise else conv_dense).generate(conv, launch)
        program = decode(key, self._primitives)
        launch = launch or tuning.choose(program)
        return loops.generate(program, launch if on_gpu else tuning.for_interpreter(launch, program))

    def _kernel(self, generated: loops.Generated, capability: int, binary: Binary | None) -> object:
        source, launch = generated.source, generated.launch
        key = (source.digest, launch, capability)
        if key not in self._kernels:
            self.sources.setdefault(source.name, {})[source.digest] = source.text
            self._kernels[key] = self._extension.Kernel(
                name=binary.name if binary else source.name,
                cubin=binary.code if binary else b"",
                interpreter=None if binary else _interpreted(source),
                warps=binary.num_warps if binary else launch.warps,
                shared_bytes=binary.shared_bytes if binary else 0,
                extra_pointers=binary.extra_pointers if binary else 0,
                x_block=launch.x_block,
                r_block=launch.r_block,
                programs_per_multiprocessor=launch.programs_per_multiprocessor,
                sums_rows=generated.sums_rows,
                partials=generated.partials,
                reads_table=generated.reads_table,
                ops=generated.ops,
                parameters=len(source.parameters),
            )
        return self._kernels[key]

    def _warn(self, error: Exception) -> None:
        if not self._warned and not self._stopping:
            self._warned = True
            warnings.warn(
                f"eagerlayout: a kernel did not compile, so its ops run one by one: {error}",
                RuntimeWarning,
                stacklevel=1,
            )


def _is_interpreted(slot: KernelSlot) -> bool:
    return slot.backend == Backend.TRITON and slot.device.type != "cuda"


@contextlib.contextmanager
def _failing(future: Future[object]) -> Iterator[None]:
    """Hands an error in the block to `future`."""
    try:
        yield
    except Exception as error:
        future.set_exception(error)


def _beyond_interrupts(work: Callable[[], object]) -> None:
    """Waits for `work` on another thread: a Ctrl-C in mid-submission would strand a slot in flight."""
    thread = threading.Thread(target=work, name="eagerlayout-submit", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python is exiting, or has no threads to spare.
        work()
    else:
        thread.join()


def _interpreted(source: KernelSource) -> Callable[[tuple[int, int], list[int]], None]:
    from ..codegen.triton.interpreter import (
        interpret,  # Imports Triton, which compiled kernels never need here.
    )

    launch = interpret(source)
    formats = [_SLOT_FORMATS.get(parameter.type, "<q") for parameter in source.parameters]

    def run(grid: tuple[int, int], slots: list[int]) -> None:
        values = (
            struct.unpack(form, struct.pack("<q", slot))[0] for form, slot in zip(formats, slots, strict=True)
        )
        launch(grid, list(values))

    return run
