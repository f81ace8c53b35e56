"""Finds the built-in ops whose kernels the program has overridden. Such an op must not be lowered."""

from __future__ import annotations

import re
from pathlib import Path

import torch

_REGISTRATION = re.compile(
    r"^(?:CPU|CUDA|Composite\w+\[alias\]): (?:registered at )?(.*?)(?::\d+)? ::", re.MULTILINE
)
_PYTHON_KERNEL = re.compile(r"aten/(\w+)[.\w]*/(?:CPU|CUDA|CompositeExplicit\w+)")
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


def program_has_python_kernels() -> bool:
    """If so, any op's kernel may call Python, through the ops that it dispatches."""
    return any(_look_up(short.removesuffix("_")) for short in _python_kernels)


def has_changed() -> bool:
    """Looks again at each op that was asked about, and for kernels in Python."""
    global _python_kernels
    before = dict(_found), _python_kernels
    matches = map(_PYTHON_KERNEL.fullmatch, list(torch.library._impls))
    _python_kernels = frozenset(match[1] for match in matches if match)
    _found.update({short: _has_foreign_kernel(short) for short in before[0]})
    return (_found, _python_kernels) != before


def _look_up(short: str) -> bool:
    if short not in _found:
        _found[short] = _has_foreign_kernel(short)
    return _found[short]


def _has_foreign_kernel(short: str) -> bool:
    schemas = (
        schema
        for name in (short, f"{short}_")
        for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    )
    dumps = (torch._C._dispatch_dump(f"{each.name}.{each.overload_name}".rstrip(".")) for each in schemas)
    return not all(_is_torchs(path) for dump in dumps for path in _REGISTRATION.findall(dump))


def _is_torchs(path: str) -> bool:
    # `torch.library`'s helpers register in their own name on the program's behalf.
    in_package = path.startswith(_TORCH) and not path.endswith("library.py")
    return in_package or "aten/src/ATen/" in path or "torch/csrc/" in path
