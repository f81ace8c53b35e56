"""Finds the built-in ops whose kernels the program has overridden. Such an op must not be lowered."""

from __future__ import annotations

import re
from pathlib import Path

import torch

_PYTHON_KERNEL = re.compile(r"aten/(\w+)[.\w]*/(?:CPU|CUDA|BackendSelect|Composite\w+)")
_BACKEND_KEYS = r"CPU|CUDA|BackendSelect|Composite\w+\[alias\]"
_AUTOGRAD_KEYS = r"Autograd(?:CPU|CUDA|\[alias\])|ADInplaceOrView"
# Torch has kernels in Python for these, and no op that the launch thread runs calls them.
_LEAVES = ("bmm", "linalg_", "_foreach_")
_TORCH = str(Path(torch.__file__).parent)

_CONVOLUTION = """_convolution cudnn_convolution cudnn_convolution_transpose mkldnn_convolution
    _conv_depthwise2d conv_depthwise3d thnn_conv2d _slow_conv2d_forward _slow_conv2d_backward add sum"""
# The ops that torch's kernel for an op calls through the dispatcher, or that we would call in its place.
_CALLEES = {
    "convolution": f"{_CONVOLUTION} mm addmm",
    "convolution_backward": f"{_CONVOLUTION} mm",
    "relu": "clamp_min",
    "hardtanh": "clamp",
    "mean": "sum div",
    "rsub": "sub",
    "_to_copy": "copy",
    "clone": "copy",
    "constant_pad_nd": "copy fill",
    "zero": "fill",
    "_fused_rms_norm": "rms_norm",
}

# The ops that the shortcuts in csrc/dispatch/ leave out, and those that they call below autograd.
_LEFT_OUT = """linear matmul to t transpose view reshape _reshape_alias _unsafe_view permute unsqueeze expand
    select slice as_strided"""
_CALLED_BELOW_AUTOGRAD = """mm addmm sum _to_copy add mul convolution convolution_backward native_batch_norm
    native_batch_norm_backward native_layer_norm native_layer_norm_backward"""

# What was found for each op that was asked about, by its name without a trailing underscore.
_found: dict[str, bool] = {}
_python_kernels: frozenset[str] = frozenset()


def is_replaced(name: str) -> bool:
    """Whether a kernel of the program's would run in some form of an op such as "aten::relu"."""
    namespace, _, short = name.partition("::")
    short = short.removesuffix("_") if not short.endswith("__") else short
    return namespace == "aten" and any(map(_look_up, [short, *_CALLEES.get(short, "").split()]))


def has_python_kernel(name: str) -> bool:
    """Whether some form of an op such as "aten::bmm" runs Python on a device. Some of torch's own do."""
    return name.removeprefix("aten::") in _python_kernels


def any_op_may_call_python() -> bool:
    """Whether there is a kernel in Python for an op that other ops' kernels may dispatch."""
    return any(not short.startswith(_LEAVES) or _has_foreign_kernel(short) for short in _python_kernels)


def has_changed() -> bool:
    """Looks again at each op that was asked about, and for kernels in Python."""
    global _python_kernels
    before = dict(_found), _python_kernels
    matches = map(_PYTHON_KERNEL.fullmatch, list(torch.library._impls))
    _python_kernels = frozenset(match[1] for match in matches if match)
    _found.update({short: _has_foreign_kernel(short) for short in before[0]})
    return (_found, _python_kernels) != before


def is_any_shortcut_op_replaced() -> bool:
    """Whether a shortcut would skip a kernel of the program's."""
    kernels = [(op, _BACKEND_KEYS) for op in _LEFT_OUT.split()]
    kernels += [(op, _AUTOGRAD_KEYS) for op in f"{_LEFT_OUT} {_CALLED_BELOW_AUTOGRAD}".split()]
    return any(_has_foreign_kernel(op, keys) for op, keys in kernels)


def _look_up(short: str) -> bool:
    if short not in _found:
        _found[short] = _has_foreign_kernel(short)
    return _found[short]


def _has_foreign_kernel(short: str, keys: str = _BACKEND_KEYS) -> bool:
    registration = re.compile(rf"^(?:{keys}): (?:registered at )?(.*?)(?::\d+)? ::", re.MULTILINE)
    schemas = (
        schema
        for name in (short, f"{short}_")
        for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    )
    dumps = (torch._C._dispatch_dump(f"{each.name}.{each.overload_name}".rstrip(".")) for each in schemas)
    return not all(_is_torchs(path) for dump in dumps for path in registration.findall(dump))


def _is_torchs(path: str) -> bool:
    # `torch.library`'s helpers register in their own name on the program's behalf.
    in_package = path.startswith(_TORCH) and not path.endswith("library.py")
    return (
        in_package
        or path.endswith("csrc/dispatch/op_guards.cpp")
        or "aten/src/ATen/" in path
        or "torch/csrc/" in path
    )
