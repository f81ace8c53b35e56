"""Hooks the calls that change what torch's ops compute: a backend's flags, or the kernels themselves."""

from __future__ import annotations

import ctypes
import importlib.machinery
import re

import torch

from ...native.interface import Extension
from .wrapping import run_after, run_before

# The flags that a deferred or queued library call reads when it runs. The others are read at the op's call.
_FLAG_SETTERS = re.compile(
    r"_set_(blas|cpu_allow|cublas|cudnn|deterministic|float32_matmul|fp32_precision)"
    r"|_set_(miopen|mkldnn|nnpack|onednn|default_dtype|default_tensor_type|sm_carveout|warnAlways)|set_flush_denormal"
    r"|_cuda_(set_cudnn|set_sync_debug_mode|(re)?setCublas|tunableop_(set_|enable|tuning_enable))"
)


def wrap(extension: Extension) -> None:
    def flush(*_args: object, **_kwargs: object) -> None:
        extension.flush_all_threads("a setting changed")

    def look_at_kernels(*_args: object, **_kwargs: object) -> None:
        extension.note_kernels_may_have_changed()

    for name in filter(_FLAG_SETTERS.match, dir(torch._C)):
        run_before(torch._C, name, flush)
    for name in ("impl", "impl_with_aoti_compile"):
        run_before(torch._C._DispatchModule, name, flush)
        run_after(torch._C._DispatchModule, name, look_at_kernels)
    run_after(torch._C._DispatchModule, "reset", look_at_kernels)
    # A shared library registers its kernels as it loads.
    run_after(ctypes.CDLL, "__init__", look_at_kernels)
    run_after(importlib.machinery.ExtensionFileLoader, "create_module", look_at_kernels)
