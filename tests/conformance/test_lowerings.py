"""Samples that reach a lowering. An entry of the database would also pass if eager ran all of its samples."""

import copy

import pytest
import torch
from torch.utils import _pytree

import eagerlayout
import eagerlayout.ops
from eagerlayout.lowering import table
from tests.conformance import databases
from tests.conformance.harness import Comparison
from tests.conformance.test_op_db import compare, in_place, name_of, out_of_place
from tests.idle_mode import OpLog
from tests.operands import pending
from tests.support import on_every_backend

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLES = [6, pytest.param(None, marks=pytest.mark.slow)]

# For each entry, the ops that at least one of its samples must not leave to eager.
LOWERED = {
    "nn.functional.embedding": "embedding",
    "index_select": "index_select",
    "gather": "gather",
    "__getitem__": "index",
    "index_add": "index_add",
    "scatter_add": "scatter_add",
    "roll": "roll",
    "flip": "flip",
    "repeat": "repeat",
    "stack": "stack",
    "cat": "cat",
    "tril": "tril",
    "triu": "triu",
    "nn.functional.interpolate.nearest": "upsample_nearest2d upsample_nearest2d_backward",
    "nn.functional.interpolate.nearest-exact": "_upsample_nearest_exact2d",
    "nn.functional.interpolate.bilinear": "upsample_bilinear2d upsample_bilinear2d_backward",
    "nn.functional.nll_loss": "nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward",
    "nn.functional.binary_cross_entropy": "binary_cross_entropy binary_cross_entropy_backward",
    "nn.functional.binary_cross_entropy_with_logits": "binary_cross_entropy_with_logits",
    "nn.functional.mse_loss": "mse_loss mse_loss_backward",
    "nn.functional.l1_loss": "abs mean",
    "nn.functional.prelu": "_prelu_kernel _prelu_kernel_backward",
    "nn.functional.glu": "glu glu_backward",
    "nn.functional.normalize": "linalg_vector_norm",
    "linalg.vector_norm": "linalg_vector_norm",
    "logsumexp": "logsumexp",
    "torch.ops.aten._safe_softmax.default": "_safe_softmax",
    "nn.functional.avg_pool2d": "avg_pool2d",
    "nn.functional.max_pool2d": "max_pool2d_with_indices",
    **{name: name for name in ("zeros", "ones", "full", "arange", "new_full", "full_like", "scalar_tensor")},
}


def lowered_in(call, sample):
    """The ops that the call makes in eager, less those that eagerlayout reports leaving to it."""
    operands = sample.input, sample.args, sample.kwargs
    with OpLog() as calls:
        call(operands, lambda tensor: tensor)
    with eagerlayout.explain() as report, eagerlayout.enable():
        call(_pytree.tree_map_only(torch.Tensor, pending, operands), pending)
    unfused = [entry.op for entry in report.entries if entry.kind == "fallback"]
    return calls.names - {op.removeprefix("aten::").partition(".")[0] for op in unfused}


def never_lowered(names, call, samples):
    missing = set(names)
    for sample in samples:
        # Once torch_geometric is imported, `torch.index_select` rejects a scalar.
        if "index_select" in names and sample.input.dim() == 0:
            continue
        if not (missing := missing - lowered_in(call, sample)):
            break
    return missing


def doubling(op):
    """None of the database's samples of `interpolate` scales by a power of two."""

    def samples(*arguments):
        for sample in op.sample_inputs_func(*arguments):
            sample.args, sample.kwargs = (), {"scale_factor": 2, "mode": op.variant_test_name}
            yield sample

    changed = copy.copy(op)
    changed.sample_inputs_func = samples
    return changed


@pytest.mark.parametrize("count", SAMPLES, ids=["sample", "all"])
@pytest.mark.parametrize("name", LOWERED)
def test_entry(gpu, name, count):
    (op,) = (op for op in databases.ops() if name_of(op) == name)
    op = doubling(op) if "nearest" in name else op
    # Only a range of integers is fused.
    dtype = torch.int64 if name == "arange" else torch.float32
    compare([op], gpu, dtype, count).finish(None)
    samples = op.sample_inputs_func(op, gpu, dtype, op.supports_autograd)
    assert not never_lowered(LOWERED[name].split(), out_of_place(op), samples)


@on_every_backend
@pytest.mark.parametrize("count", [2, SAMPLES[1]], ids=["sample", "all"])
def test_foreach_ops(device, count, request):
    names = {row.op._opname for row in table.ROWS.values() if row.family == "foreach"}
    entries, comparison, missing = {op.name: op for op in databases.foreach_ops()}, Comparison({}), set()
    for name in sorted(names):
        op = entries[name.rstrip("_")]
        call = in_place(op) if name.endswith("_") else out_of_place(op)
        samples = list(op.sample_inputs(device, torch.float32, num_input_tensors=[2], same_size=True))
        if name == "_foreach_norm":
            # Its samples ask for a float64 result, which only eager gives.
            for sample in samples:
                sample.kwargs.pop("dtype", None)
        for sample in databases.spread(samples, count):
            comparison.add(name, call, (sample.input, sample.args, sample.kwargs), torch.float32)
        missing |= never_lowered([name], call, samples)
    comparison.finish("pending")
    # Eager's CPU kernel rounds a square root in a way of its own, which C++ kernels leave to it.
    is_cpp = request.node.callspec.params["device"] == "cpp"
    assert missing == ({"_foreach_sqrt", "_foreach_sqrt_"} if is_cpp else set())
