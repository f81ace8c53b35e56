"""Every module in torch's ModuleInfo database, in training and in evaluation."""

import pytest
import torch

import eagerlayout
from tests.conformance import databases, exceptions
from tests.conformance.harness import Comparison, gradients, tensors_in

SHARDS = 4
gpu, slow = pytest.mark.gpu, pytest.mark.slow

pytestmark = [pytest.mark.usefixtures("forced"), pytest.mark.filterwarnings("ignore")]


def run_module(info, device, dtype, training):
    def call(operands, state):
        (made_with, options), (args, kwargs) = operands
        module = info.module_cls(*made_with, **options).to(device, dtype).train(training)
        with torch.set_grad_enabled(training):
            results = module(*args, **kwargs)
        leaves = [*tensors_in((args, kwargs)), *module.parameters()]
        return results, gradients(results, leaves, state), list(module.buffers())

    return call


def operands_of(sample):
    return [(each.args, each.kwargs) for each in (sample.constructor_input, sample.forward_input)]


def compare(shard, device, dtype, count, **options):
    comparison = Comparison(exceptions.MODULES)
    for info in databases.modules()[shard::SHARDS]:
        for training in (True, False):
            samples = info.module_inputs_func(
                info, device=device, dtype=dtype, requires_grad=training, training=training
            )
            for sample in databases.spread((each for each in samples if each.forward_input), count):
                call = run_module(info, device, dtype, training)
                comparison.add(info.name, call, operands_of(sample), dtype, **options)
    comparison.finish()


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=gpu)])
def test_a_sample(where, shard):
    compare(shard, where, torch.float32, 1)
    stats = eagerlayout.stats()
    assert stats.replays + stats.launches > 0


@slow
@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=gpu)])
@pytest.mark.parametrize("fusion", [True, False], ids=["fusion", "layout"])
def test_every_sample(fusion, where, shard):
    # No float64 convolution gets a hidden layout on the GPU.
    compare(shard, where, torch.float64 if where == "cpu" else torch.float32, None, fusion=fusion)


@slow
@pytest.mark.parametrize("shard", range(SHARDS))
def test_interpreted_kernels(monkeypatch, shard):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    compare(shard, "cpu", torch.float32, 3)
    assert eagerlayout.stats().launches > 0


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=gpu)])
def test_error_inputs(where):
    comparison = Comparison(exceptions.MODULES)
    for info in databases.modules():
        if info.module_error_inputs_func is None:
            continue
        errors = info.module_error_inputs_func(
            info, device=where, dtype=torch.float32, requires_grad=False, training=True
        )
        for sample in (error.module_error_input for error in errors):
            if sample.forward_input:
                call = run_module(info, where, torch.float32, training=True)
                comparison.add(info.name, call, operands_of(sample), torch.float32)
    comparison.finish()
