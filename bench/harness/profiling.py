"""Which GPU kernels a step runs, and for how long."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

TOP_KERNELS = 30
MAX_NAME_CHARS = 200

# Generated kernels are named after the ops around them, which may include a convolution or a matmul.
_GENERATED = re.compile(r"fused_(?!convolution)|triton_(?!tem_)")
_TRANSPOSE = re.compile(
    r"nc\w?hw\w{0,8}To\w{0,8}n\w?hwc|n\w?hwc\w{0,8}To\w{0,8}nc\w?hw|tensorTransform", re.I
)
_FLOOR = re.compile(
    r"conv(?!ert)|fprop|dgrad|wgrad|winograd|fft|gemm|gemv|nvjet|xmma|cutlass|splitKreduce|triton_tem_"
    r"|flash|fmha|sdpa",
    re.I,
)
_BOILERPLATE = re.compile(r"^void |at::native::|\(anonymous namespace\)::|c10::|std::")


class Kernel(NamedTuple):
    name: str
    ms: float


def record_kernels(run: Callable[[], object]) -> list[Kernel]:
    """Every launch of one step, copies and fills included."""
    torch.cuda.synchronize()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*clears events at the end of each cycle")
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            run()
            torch.cuda.synchronize()
    return [
        Kernel(event.name, event.time_range.elapsed_us() / 1e3)
        for event in profiler.events() or ()
        if event.device_type == DeviceType.CUDA and not event.is_user_annotation
    ]


def kind_of(name: str) -> str:
    """`floor` is convolution, matmul and attention; `transpose` is cuDNN changing a layout inside a call."""
    if _GENERATED.match(name):
        return "generated"
    if _TRANSPOSE.search(name):
        return "transpose"
    return "floor" if _FLOOR.search(name) else "other"


def summarize(kernels: Sequence[Kernel]) -> dict[str, Any]:
    by_kind: dict[str, list[float]] = defaultdict(list)
    by_name: dict[tuple[str, str], list[float]] = defaultdict(list)
    for name, ms in kernels:
        kind = kind_of(name)
        by_kind[kind].append(ms)
        by_name[_BOILERPLATE.sub("", name)[:MAX_NAME_CHARS], kind].append(ms)
    ranked = sorted(by_name.items(), key=lambda item: -sum(item[1]))
    return {
        "kernel_ms": sum(kernel.ms for kernel in kernels),
        "kernel_count": len(kernels),
        "floor_ms": sum(by_kind["floor"]),
        "generated_ms": sum(by_kind["generated"]),
        "transpose_ms": sum(by_kind["transpose"]),
        "transpose_count": len(by_kind["transpose"]),
        "top_kernels": [
            {"name": name, "kind": kind, "count": len(times), "ms": round(sum(times), 4)}
            for (name, kind), times in ranked[:TOP_KERNELS]
        ],
    }
