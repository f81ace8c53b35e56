"""Wraps the torch calls that matter to the runtime but reach neither the dispatcher nor a barrier.

Some matter before the first block: an address that is taken then may be written through later. Those calls
are wrapped on import, and what they see is kept here until the extension starts, as it may not even be built
yet.
"""

from __future__ import annotations

import functools
import gc
import os
from collections.abc import Callable

import torch

from ...native.interface import Extension
from . import addresses, graphs, inference_mode, launch_thread, ordering, profiler, settings, wrapping


@functools.cache
def watch() -> None:
    addresses.wrap()
    inference_mode.wrap()
    ordering.wrap()
    graphs.wrap()
    launch_thread.wrap()
    profiler.wrap()
    wrapping.rebind_aliases()


def connect(extension: Extension, wait_for_kernels: Callable[[], None]) -> None:
    watch()
    addresses.connect(extension)
    inference_mode.connect(extension)
    ordering.connect(extension)
    graphs.connect(extension, wait_for_kernels)
    launch_thread.connect(extension)
    profiler.connect(extension)
    settings.wrap(extension)
    _wrap_backward(extension)
    # Cached weights hold on to their sources, so they go when the program asks for memory back.
    wrapping.run_before(torch._C, "_cuda_emptyCache", extension.sweep)
    wrapping.run_before(torch._C, "_accelerator_emptyCache", extension.sweep)
    # Otherwise each of a data loader's workers would compute, and keep, a pending dataset of its own.
    os.register_at_fork(before=functools.partial(extension.flush, "the process forked"))
    gc.callbacks.append(extension.on_collection)
    wrapping.rebind_aliases()


def _wrap_backward(extension: Extension) -> None:
    # With no Python frame of ours, there is none for torch.compile to trace or for a traceback to show.
    if engine := getattr(torch.autograd, "_engine_run_backward", None):
        wrapper = functools.update_wrapper(functools.partial(extension.run_backward, engine), engine)
        vars(torch.autograd)["_engine_run_backward"] = wrapper
