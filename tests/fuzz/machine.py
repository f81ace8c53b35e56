"""Runs a program's statements one by one, and records all that the program could see."""

import contextlib
import copy
import ctypes
import functools
import pickle
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import eagerlayout

from .gpu_machine import Streams


class Observation(NamedTuple):
    # "error", "versions", "metadata", "aliasing" or "values".
    kind: str
    where: str
    # For "values", a plain tensor on the CPU.
    seen: object


def plainly():
    """Keeps the harness's own ops from the runtime, without the flush that `disable()` makes."""
    return torch._C._DisableTorchDispatch()


def data(seed, shape, dtype, *, device, positive=False):
    values = np.random.default_rng(seed).standard_normal(shape)
    values = np.abs(values) + 0.5 if positive else values
    values = values if dtype.is_floating_point else values > 0 if dtype == torch.bool else abs(values) * 3
    with plainly():
        return torch.tensor(values).to(device, dtype)


def indices(seed, shape, low, high, dtype=torch.int64, *, device):
    with plainly():
        return torch.tensor(np.random.default_rng(seed).integers(low, high, shape)).to(device, dtype)


def read_address(tensor):
    """The elements, as an extension would find them from `data_ptr()` and the strides."""
    if tensor.numel() == 0 or not tensor.is_cpu:
        return torch.from_dlpack(tensor.detach()).cpu()
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = bytearray(ctypes.string_at(tensor.data_ptr(), span * tensor.itemsize))
    with plainly():
        return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())


def zero_address(tensor):
    """Clears the first element behind the dispatcher's back."""
    if tensor.numel() and tensor.is_cpu:
        ctypes.memset(tensor.data_ptr(), 0, tensor.itemsize)


def whole_storage(tensor):
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())


def metadata(tensor):
    return {
        "type": type(tensor).__name__,
        "dtype": tensor.dtype,
        "shape": tuple(tensor.shape),
        "strides": tensor.stride(),
        "offset": tensor.storage_offset(),
        "requires_grad": tensor.requires_grad,
    }


def gradient_of(tensor):
    try:
        return tensor.grad
    except RuntimeError:  # It is a view that autograd can no longer follow.
        return None


def _version(tensor):
    try:
        return tensor._version
    except RuntimeError:  # It was made in inference mode.
        return None


@functools.lru_cache(4096)
def _compiled(statement):
    return compile(statement, "<program>", "exec")


class Machine(contextlib.ExitStack):
    """With `optimised` false, `enable` and `disable` do nothing. Every thread runs inside `around()`."""

    def __init__(self, device, *, optimised=False, around=contextlib.nullcontext):
        super().__init__()
        self.observations = []
        self.blocks = []
        self._around = around
        self._statement = ""
        self._streams = Streams(self._execute_all)
        self.names = {
            "torch": torch,
            "F": F,
            "copy": copy,
            "pickle": pickle,
            "device": device,
            "data": functools.partial(data, device=device),
            "indices": functools.partial(indices, device=device),
            "read_address": read_address,
            "zero_address": zero_address,
            "whole_storage": whole_storage,
            "enable": eagerlayout.enable if optimised else lambda **_: contextlib.nullcontext(),
            "disable": eagerlayout.disable if optimised else contextlib.nullcontext,
            "enter": self._enter,
            "leave": self._leave,
            "see": self._see,
            "on_threads": self._on_threads,
            "while_serving": self._while_serving,
            "streams": self._streams,
        }

    def __enter__(self):
        self.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", message="eagerlayout")
        self.enter_context(self._around())
        self.callback(self.names.clear)
        self.callback(self._streams.close)
        self.callback(self._leave_all)
        torch.default_generator.manual_seed(0)
        if self.names["device"] != "cpu":
            torch.cuda.manual_seed_all(0)
        return self

    def tensors(self):
        return {name: value for name, value in self.names.items() if isinstance(value, torch.Tensor)}

    def _versions(self):
        return {name: _version(tensor) for name, tensor in self.tensors().items()}

    def execute(self, statement):
        """Returns what the statement raised, as text, or None."""
        self._statement, problem, before = statement, None, self._versions()
        assigned = statement.partition(" = ")[0]
        try:
            exec(_compiled(statement), self.names)
        except Exception as error:
            problem = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            # The rest names version counts and autograd nodes, which differ under any dispatch mode.
            problem = problem.partition("modified by an inplace operation")[0]
        self.observations.append(Observation("error", statement, problem))
        # Where a count starts depends on how a composite op was decomposed. Autograd looks only for a change.
        before.pop(assigned, None)
        changed = [name for name, version in self._versions().items() if before.get(name, version) != version]
        self.observations.append(Observation("versions", statement, changed))
        if isinstance(result := self.names.get(assigned), torch.Tensor):
            self.observations.append(Observation("metadata", statement, metadata(result)))
        return problem

    def _execute_all(self, statements):
        for statement in statements:
            exec(_compiled(statement), self.names)
        return self.tensors().values()

    def finish(self):
        """Leaves every block, then looks at all that is still alive."""
        self._leave_all()
        tensors = self.tensors()
        tensors |= {
            f"{name}.grad": grad for name, t in tensors.items() if (grad := gradient_of(t)) is not None
        }
        for name, tensor in tensors.items():
            self.observations.append(Observation("metadata", f"{name} at the end", metadata(tensor)))
            self._record(f"{name} at the end", tensor)
        owners = {}
        groups = {name: owners.setdefault(t.untyped_storage()._cdata, name) for name, t in tensors.items()}
        self.observations.append(Observation("aliasing", "the end", groups))
        self._record("the next random numbers", torch.rand(2, device=self.names["device"]))

    def _record(self, where, value):
        with plainly(), torch.no_grad():
            value = value if isinstance(value, torch.Tensor) else torch.tensor(value)
            self.observations.append(Observation("values", where, value.to("cpu", copy=True)))

    def _see(self, value, dtype=None):
        """Python numbers forget the precision that they were computed in, which `dtype` gives back."""
        with plainly():
            self._record(self._statement, value if dtype is None else torch.tensor(value, dtype=dtype))

    def _enter(self, block):
        block.__enter__()
        self.blocks.append(block)

    def _leave(self):
        self.blocks.pop().__exit__(None, None, None)

    def _leave_all(self):
        while self.blocks:
            self._leave()

    def _on_threads(self, *functions, enabled=False):
        ready = threading.Barrier(len(functions))

        def work(function):
            with self._around(), self.names["enable"]() if enabled else contextlib.nullcontext():
                ready.wait()
                return function()

        with self._streams.lending_the_default(), ThreadPoolExecutor(len(functions)) as threads:
            results = list(threads.map(work, functions))
        return results if len(results) > 1 else results[0]

    def _while_serving(self, statements, write):
        """Calls `write` while two other threads repeat the statements, whose results may be anything."""
        served, written = threading.Event(), threading.Event()

        def serve():
            while not written.is_set():
                names = dict(self.names)
                with torch.no_grad(), contextlib.suppress(Exception):
                    for statement in statements:
                        exec(_compiled(statement), names)
                    (names[statements[0].partition(" = ")[0]] + 0).cpu()
                served.set()

        def write_once():
            try:
                served.wait()
                with torch.no_grad():
                    write()
            finally:
                written.set()

        self._on_threads(serve, serve, write_once, enabled=True)


def run(program, device, **options):
    with Machine(device, **options) as machine:
        for statement in program:
            machine.execute(statement)
        machine.finish()
    return machine.observations
