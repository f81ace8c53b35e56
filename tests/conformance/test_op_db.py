"""Every op in torch's OpInfo database: forward, backward, in place, and on the inputs that it must reject."""

import contextlib

import pytest
import torch

import eagerlayout
from tests.conformance import databases, exceptions
from tests.conformance.harness import Comparison, gradients, tensors_in
from tests.support import state_of

SHARDS = 8
# With fusion, each sample may wait for kernels to compile.
SHARDS_OF_EVERY_SAMPLE = 48
gpu, slow = pytest.mark.gpu, pytest.mark.slow

pytestmark = [pytest.mark.usefixtures("forced"), pytest.mark.filterwarnings("ignore")]


def shard_of(index, count=SHARDS):
    # The jiterator compiles CUDA source for each sample, and never passes the dispatcher.
    return [op for op in databases.ops()[index::count] if not op.name.startswith("jiterator")]


def name_of(op):
    return f"{op.name}.{op.variant_test_name}".rstrip(".")


def out_of_place(op):
    def call(operands, state):
        first, args, kwargs = operands
        results = op(first, *args, **kwargs)
        return results, gradients(results, tensors_in(operands), state)

    return call


def in_place(op):
    def call(operands, state):
        first, args, kwargs = operands
        with torch.no_grad():
            before = [tensor.clone() for tensor in tensors_in(first)]
            return before, op.inplace_variant(first, *args, **kwargs)

    return call


def compare(ops, device, dtype, count, **options):
    comparison = Comparison(exceptions.OPS)
    for op in ops:
        if dtype not in op.supported_dtypes(device):
            continue
        backward = op.supports_autograd and dtype in op.supported_backward_dtypes(device)
        # `op.sample_inputs` would inspect the whole Python stack for each sample.
        for sample in databases.spread(op.sample_inputs_func(op, device, dtype, backward), count):
            operands = sample.input, sample.args, sample.kwargs
            comparison.add(name_of(op), out_of_place(op), operands, dtype, **options)
            if op.inplace_variant and not sample.broadcasts_input:
                comparison.add(name_of(op), in_place(op), operands, dtype, **options)
    return comparison


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=gpu)])
def test_a_sample(where, shard):
    compare(shard_of(shard), where, torch.float32, 1).finish()
    stats = eagerlayout.stats()
    assert stats.replays + stats.launches > 0


@pytest.mark.parametrize(
    "family", ["avg_pool", "max_pool", "interpolate", "functional.pad", "shuffle", "batch_norm"]
)
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=gpu)])
def test_atens_own_channels_last_kernels(where, family):
    """They are separate from the contiguous ones, and have faults of their own."""
    compare(
        [op for op in databases.ops() if family in op.name], where, torch.float32, 12, fusion=False
    ).finish()


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=gpu)])
def test_no_in_place_op_slips_past_the_write_barrier(where):
    """Where no mode sees it, as on another thread. A kernel could write through a constant pointer."""
    missed, checked = [], 0
    for op in [*databases.ops(), *databases.foreach_ops()]:
        if not op.inplace_variant or torch.float32 not in op.supported_dtypes(where):
            continue
        for sample in databases.spread(op.sample_inputs(where, torch.float32), 2):
            targets = [each for each in tensors_in(sample.input) if each.layout == torch.strided]
            before = [each.clone() for each in targets]
            with eagerlayout.enable():
                readers = [each * 1 for each in targets]
                checked += sum(state_of(reader) == "pending" for reader in readers)
                with torch._C._DisableTorchDispatch(), contextlib.suppress(Exception):
                    op.inplace_variant(sample.input, *sample.args, **sample.kwargs)
            if not all(torch.allclose(a, b, 0, 0, True) for a, b in zip(readers, before, strict=True)):
                missed.append(name_of(op))
    assert not missed and checked > 300


@slow
@pytest.mark.parametrize("shard", range(SHARDS_OF_EVERY_SAMPLE))
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=gpu)])
@pytest.mark.parametrize("fusion", [True, False], ids=["fusion", "layout"])
def test_every_sample(fusion, where, shard):
    compare(shard_of(shard, SHARDS_OF_EVERY_SAMPLE), where, torch.float32, None, fusion=fusion).finish()


@slow
@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=gpu)])
def test_other_floats(where, dtype, shard):
    # No float64 convolution gets a hidden layout on the GPU.
    state = "pending" if (where, dtype) == ("cuda", torch.float64) else "hidden"
    compare(shard_of(shard), where, dtype, 4).finish(state)


@slow
@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=gpu)])
def test_under_autocast(where, shard):
    """Autocast also reaches the ops that an eager kernel calls, which a fused kernel never runs."""
    with torch.autocast(where, torch.bfloat16):
        compare(shard_of(shard), where, torch.bfloat16, 4).finish("pending")


@slow
@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool], ids=str)
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=gpu)])
def test_integers(where, dtype, shard):
    compare(shard_of(shard), where, dtype, 4).finish("pending")


@slow
@pytest.mark.parametrize("shard", range(SHARDS))
def test_interpreted_kernels(monkeypatch, shard):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    compare(shard_of(shard), "cpu", torch.float32, 4).finish()
    assert eagerlayout.stats().launches > 0


@slow
@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64], ids=str)
def test_cpp_kernels(cpu_kernels, dtype, shard):
    compare(shard_of(shard), "cpu", dtype, None if dtype == torch.float32 else 4).finish("pending")
    assert eagerlayout.stats().launches > 0


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=gpu)])
@pytest.mark.parametrize("count", [3, pytest.param(None, marks=slow)], ids=["sample", "all"])
def test_error_inputs(where, count):
    comparison = Comparison(exceptions.OPS)
    for op in databases.ops():
        for error in databases.spread(op.error_inputs_func(op, where) if op.error_inputs_func else (), count):
            sample = error.sample_input
            comparison.add(name_of(op), out_of_place(op), (sample.input, sample.args, sample.kwargs), None)
    comparison.finish()
