"""Dropout on a GPU. The fused kernel draws the very mask that eager's kernel would."""

from __future__ import annotations

import torch

from ..ir.program import HALVES, VECTOR_BYTES, Primitive
from ..ir.scalar import Expression, Function, Operand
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
    inputs = [trace.arange(input.numel)]
    if trace.is_captured():
        seed, start, skipped = trace.reserve_graph_draws(draws)
        inputs, scalars = [*inputs, seed, start], [skipped, keep]
        # `start + skipped`. As a separate node it could run in place, and `start` is the generator's memory.
        offset: Expression = Operand(2) + Operand(3)
        op, fixed = torch.ops.eagerlayout.dropout_mask_in_graph.default, [vector, threads]
    else:
        scalars, offset = [*trace.reserve_draws(draws), keep], Operand(2)
        op, fixed = torch.ops.eagerlayout.dropout_mask.default, [vector]
    integers = len(scalars) - 1
    probability = Operand(len(inputs) + integers)
    keeps = Function.DROPOUT_KEEPS(Operand(0), Operand(1), offset, probability, vector, threads)
    primitive = Primitive(
        "dropout",
        keeps,
        (torch.int64,) * len(inputs),
        (*(torch.int64,) * integers, torch.float32),
        torch.bool,
    )
    arguments = (
        *((Source.INPUT, index, None) for index in range(len(inputs))),
        *((Source.SCALAR, index, None) for index in range(integers)),
        (Source.FLOAT, integers, None),
        *((Source.FIXED, 0, each) for each in fixed),
    )
    in_memory_order = trace.apply(primitive, Replay(op, arguments, role=Role.RANDOM), inputs, scalars)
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
