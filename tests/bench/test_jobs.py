"""The small form of each job gives eager's results under eagerlayout."""

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

import eagerlayout
from bench.harness import accuracy
from bench.harness.variants import VARIANTS
from bench.jobs import report
from bench.jobs.catalog import JOBS
from bench.jobs.common import leave_group

CPU = torch.device("cpu")
STEPS = 3
TOLERANCE = 1e-4
LOOSER_TOLERANCES = {
    # Eager's own float32 gradients of this network are 6e-3 from its float64 ones.
    "ddp_tuned_resnet": 2e-2,
    # One PReLU's input is 9e-7, so rounding decides its slope, which moves the gradients by 4e-4.
    "unet3d": 1e-3,
}

# For each job, the library that it needs, and the counters that show the runtime at work on a CPU.
EXPECTED = {
    "lora_llama": ("peft", ["replays"]),
    "generate_qwen": ("transformers", ["replays"]),
    "sd_train": ("diffusers", ["hidden_convs", "replays"]),
    "sd_sample": ("diffusers", ["hidden_convs", "replays"]),
    "gat_train": ("torch_geometric", ["replays"]),
    "unet3d": ("torch", ["hidden_convs", "replays"]),
    "ddp_tuned_resnet": ("torchvision", ["replays"]),
    "fsdp_llama": ("transformers", ["replays"]),
    "served_in_a_graph": ("torchvision", ["hidden_convs", "folds"]),
    "dcgan_train": ("torch", ["hidden_convs", "replays"]),
    "char_gpt": ("torch", ["replays"]),
    "embed_sentences": ("transformers", ["replays"]),
}


@pytest.fixture(autouse=True)
def no_group_left_behind(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    yield
    leave_group()


def run(name, variant):
    """Each step's result, and the first step's gradients. Adam magnifies rounding in the later ones."""
    gradients = []

    def keep_gradients(optimizer, args, kwargs):
        if not gradients:
            grads = [p.grad for group in optimizer.param_groups for p in group["params"]]
            gradients.extend((g.to_local() if isinstance(g, DTensor) else g).clone() for g in grads)

    step = JOBS[name].make_step(VARIANTS[variant](), CPU, small=True)
    with register_optimizer_step_pre_hook(keep_gradients):
        results = [step() for _ in range(STEPS)]
    return results, accuracy.snapshot(gradients)


@pytest.mark.parametrize(
    ("name", "op", "module", "advice"),
    [
        ("lora_llama", "aten::bernoulli_.float", "lora_dropout.default", "Checkpoint fewer layers"),
        ("gat_train", "aten::scatter_add_", "aggr_module", None),
        ("unet3d", "aten::bernoulli_.float", "_UNet.stem.2", None),
    ],
)
def test_explain_finds_what_is_in_the_way(name, op, module, advice, forced):
    pytest.importorskip(EXPECTED[name][0])
    step = JOBS[name].make_step(VARIANTS["eagerlayout"](), CPU, small=True)
    with eagerlayout.explain() as explained:
        step()
    unfused = [entry for entry in explained.entries if entry.kind == "fallback"]
    assert any(entry.op == op and entry.module.endswith(module) and entry.bytes for entry in unfused)
    assert all(entry.detail and entry.source for entry in unfused)
    assert not any(entry.kind == "uncovered" for entry in explained.entries)
    assert advice is None or advice in str(explained)


@pytest.mark.parametrize("name", JOBS)
def test_matches_eager(name, forced):
    library, counters = EXPECTED[name]
    pytest.importorskip(library)
    want, want_gradients = run(name, "eager")
    assert not any(getattr(eagerlayout.stats(), counter) for counter in counters)

    got, got_gradients = run(name, "eagerlayout")

    stats = eagerlayout.stats()
    assert all(getattr(stats, counter) for counter in counters), stats
    tolerance = LOOSER_TOLERANCES.get(name, TOLERANCE)
    torch.testing.assert_close(got[0], want[0], rtol=TOLERANCE, atol=TOLERANCE, check_stride=True)
    torch.testing.assert_close(got, want, rtol=0, atol=tolerance, check_stride=True)
    assert accuracy.relative_error(got_gradients, want_gradients) < tolerance
    assert accuracy.strides_match(got_gradients, want_gradients)


def test_the_table_tells_a_failure_from_a_variant_that_does_not_apply():
    reason = JOBS["fsdp_llama"].why_not("compile-graphs", torch.device("cuda"))
    measured = {"step_spread": 0.0, "host_ms": 1.0, "first_step_s": 1.0}
    fields = {
        "eager": {**measured, "step_ms": 10.0, "peak_bytes": 2**31},
        "eagerlayout": {**measured, "step_ms": 4.0, "peak_bytes": 2**30},
        "compile": {"failure": "prepare: no answer"},
        "compile-graphs": {"not_applicable": reason},
    }
    records = [{"job": "fsdp_llama", "variant": variant, **each} for variant, each in fields.items()]

    *_, row, note = report.tables(records, ["fsdp_llama"], list(fields))[-1].splitlines()

    assert row.split()[1:9] == [
        "10.00",
        "2.50",
        "FAILED",
        "n/a",
        "1.0/1.0/-/-",
        "-/-/-/-",
        "2.00",
        "0.50/-/-",
    ]
    assert note.endswith(reason)
