"""Dropout on a GPU. The fused kernel draws the very mask that eager's kernel would."""

from __future__ import annotations

import torch

from ..ir.program import HALVES, VECTOR_BYTES, Primitive
from ..ir.scalar import Function, Operand
from ..lowering.primitives import Replay, Role, Source
from ..lowering.reasons import Reason
from ..lowering.strides import Strides
from ..lowering.symbols import Number, Tensor, Value
from ..lowering.table import lowering
from ..lowering.trace import Trace
from .algebra import Algebra

aten = torch.ops.aten

# How ATen's kernel divides its work is no part of torch's interface. Newer versions need their Dropout.cu
# read.
NEWEST_KNOWN_TORCH = (2, 14)
_BLOCK_THREADS = 256
_VALUES_PER_DRAW = 4


def _most_threads(device: torch.device) -> int:
    gpu = torch.cuda.get_device_properties(device)
    return int(
        gpu.multi_processor_count * (gpu.max_threads_per_multi_processor // _BLOCK_THREADS) * _BLOCK_THREADS
    )


def _mask(trace: Trace, input: Tensor, keep: Number) -> Value:
    # With fewer elements than this, the kernel has fewer threads. Each then runs at most once either way.
    threads, vector = _most_threads(trace.target.device), VECTOR_BYTES // input.dtype.itemsize
    trace.require(input.is_aligned(), input.numel // vector * vector == input.numel, reason=Reason.UNALIGNED)
    draws = ((input.numel - 1) // (threads * _VALUES_PER_DRAW) + 1) * _VALUES_PER_DRAW
    keeps = Function.DROPOUT_KEEPS(*map(Operand, range(4)), vector, threads)
    if trace.is_captured():
        seed, start, skipped = trace.reserve_graph_draws(draws)
        offset = Algebra(trace).add(start, trace.constant(skipped, [], torch.int64))
        primitive = Primitive("dropout", keeps, (torch.int64,) * 3, (torch.float32,), torch.bool)
        op = torch.ops.eagerlayout.dropout_mask_in_graph.default
        replay = Replay(op, ((Source.INPUT, 0, None),), role=Role.RANDOM)
        in_memory_order = trace.apply(primitive, replay, [trace.arange(input.numel), seed, offset], [keep])
    else:
        primitive = Primitive(
            "dropout", keeps, (torch.int64,), (torch.int64, torch.int64, torch.float32), torch.bool
        )
        sources = (Source.INPUT, 0), (Source.SCALAR, 0), (Source.SCALAR, 1), (Source.FLOAT, 2)
        arguments = (*((*source, None) for source in sources), (Source.FIXED, 0, vector))
        replay = Replay(torch.ops.eagerlayout.dropout_mask.default, arguments, role=Role.RANDOM)
        scalars = [*trace.reserve_draws(draws), keep]
        in_memory_order = trace.apply(primitive, replay, [trace.arange(input.numel)], scalars)
    return trace.view(in_memory_order, input.sizes, input.strides)


@lowering("copy", aten.native_dropout.default)
def dropout(trace: Trace, input: Tensor, p: Number, train: bool | None) -> None:
    trace.insist(trace.target.device.type == "cuda", Reason.GPU_ONLY)
    trace.require_kernels(exact=True)
    version = tuple(map(int, torch.__version__.split(".")[:2]))
    trace.insist(version <= NEWEST_KNOWN_TORCH, Reason.UNKNOWN_RANDOM)
    trace.insist(train is not False, Reason.OPTION)
    trace.insist(input.dtype in (torch.float32, *HALVES), Reason.DTYPE)
    trace.require(p > 0, p < 1, reason=Reason.NUMBER)
    trace.require(input.is_dense(), reason=Reason.STRIDES)
    trace.require(input.numel < 2**31, reason=Reason.TOO_LARGE)
    math = Algebra(trace)
    x, mask = math.widen(input), _mask(trace, input, 1 - p)
    # In another order than eager's, neighbouring elements would not share a draw.
    if input.is_hidden():
        trace.evaluate(mask)
        # Several kernels read the mask beside the image, and lose more to its layout than a copy costs.
        mask = trace.store_channels_last(mask) if input.rank in (4, 5) else mask
    scale = math.apply(aten.reciprocal.default, trace.constant(1 - p, [], torch.float32))
    trace.give(math.cast(math.mul(x, mask, scale), input.dtype), Strides.PRESERVED, input)
    trace.give(mask, Strides.PRESERVED, input)
