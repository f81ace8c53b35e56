"""Hooks `inference_mode`, which overwrites the flags that show a custom autograd function's `forward`.

That `forward` may be a checkpoint's first run, so the extension is told which threads have masked one
(csrc/dispatch/recomputation.h). The hooks are on the guard that `torch.inference_mode` and compiled graphs
both use. `torch.compile` never traces it.
"""

from __future__ import annotations

import threading
import weakref

import torch

from ...native.interface import Extension
from .wrapping import Function, replace, untraced

_extension: Extension | None = None
# The thread of each guard that masks a `forward`. Tasks and generators may leave their guards in any order
# and on any thread, or drop them, so this is no stack.
_masking: dict[weakref.ref[object], int] = {}


def wrap() -> None:
    guard_type = getattr(torch._C, "_InferenceMode", None)
    # A guard takes effect when it is made. Its `__enter__` does nothing.
    replace(guard_type, "__init__", _wrap_init)
    replace(guard_type, "__exit__", _wrap_exit)


def connect(extension: Extension) -> None:
    global _extension
    _extension = extension
    _publish()


def _wrap_init(original: Function) -> Function:
    @untraced
    def enter(guard: object, mode: bool) -> None:
        in_forward = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
        original(guard, mode)
        if in_forward:
            _masking[weakref.ref(guard, _forget)] = threading.get_ident()
            _publish()

    return enter


def _wrap_exit(original: Function) -> Function:
    @untraced
    def leave(guard: object, kind: object, error: object, traceback: object) -> None:
        original(guard, kind, error, traceback)
        if _masking:
            _forget(weakref.ref(guard))

    return leave


@untraced
def _forget(guard: weakref.ref[object]) -> None:
    if _masking.pop(guard, None) is not None:
        _publish()


def _publish() -> None:
    if _extension is not None:
        _extension.set_masked_forwards(_masking)
