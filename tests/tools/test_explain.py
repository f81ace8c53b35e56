import json
import sys

import pytest
import torch
from torch import nn

import eagerlayout
from eagerlayout.compile import cpp, pool
from eagerlayout.runtime import process
from eagerlayout.tools import explain
from eagerlayout.tools.report import ROWS_PER_KIND, Entry, Report, worst_first
from tests.processes import run_python


def next_line():
    return f"{__file__}:{sys._getframe(1).f_lineno + 1}"


def of_kind(report, kind):
    return [entry for entry in report.entries if entry.kind == kind]


def hidden_activation(size=8):
    return nn.Conv2d(4, 4, 1, bias=False)(torch.randn(2, 4, size, size))


@pytest.mark.parametrize("inside", [False, True])
def test_reports_a_fusion_with_its_line_and_source(device, inside):
    x = torch.randn(8, 8, device=device)
    first, second = eagerlayout.explain(), eagerlayout.enable()
    with second if inside else first as a, first if inside else second as b:
        y = (x * 2).relu()
        line = next_line()
        y @ y
    report = a or b
    assert [entry for entry in report.entries if entry.kind != "wait"] == [
        Entry("library", "aten::mm", "", line, 1, 3 * x.nbytes),
        Entry("fusion", "aten::mm", "fused_mul_relu", line, 1, x.nbytes),
    ]
    assert "def fused_mul_relu(" in report.kernels["fused_mul_relu"]
    assert not report.notes


def test_reports_convolutions_and_folds(device):
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)).to(device).eval()
    with eagerlayout.explain() as report, eagerlayout.enable(), torch.no_grad():
        model(torch.randn(2, 8, 8, 8, device=device)).sum().item()
    (convolution,), (fold,) = of_kind(report, "convolution"), of_kind(report, "fold")
    assert "channels_last" in convolution.detail
    assert fold.count == 1


def test_the_costliest_restore_comes_first(forced):
    with eagerlayout.explain() as report, eagerlayout.enable():
        for _ in range(3):
            hidden_activation(4).detach().numpy()
        large = hidden_activation(16).detach()
        line = next_line()
        large.numpy()
    assert [(e.count, e.bytes) for e in of_kind(report, "restore")] == [(1, large.nbytes), (3, 3 * 512)]
    assert of_kind(report, "restore")[0].source == line


def test_a_backward_op_names_the_call_and_the_node(device):
    conv = nn.Conv2d(8, 8, 3).to(device)
    with eagerlayout.explain() as report, eagerlayout.enable():
        loss = conv(torch.randn(2, 8, 8, 8, device=device)).sum()
        line = next_line()
        loss.backward()
    assert f"{line} (ConvolutionBackward0)" in [entry.source for entry in of_kind(report, "convolution")]


def test_json_holds_everything(device):
    with eagerlayout.explain() as report, eagerlayout.enable():
        _pending = torch.randn(8, device=device).sin().cos()
    data = json.loads(report.to_json())
    assert [Entry(**entry) for entry in data["entries"]] == report.entries
    assert of_kind(report, "flush")
    assert (data["notes"], data["kernels"]) == (report.notes, report.kernels)


def test_the_table():
    entries = [
        Entry("fusion", "aten::mm", "fused_add", "/src/a.py:1", 2, 1 << 20),
        Entry("fusion", "aten::mm", "fused_add", "/src/a.py:2", 1, 1 << 21),
        Entry("flush", "", "the block was left", "/src/a.py:3", 2, 12),
        Entry("restore", "aten::roll", "no rule", "/src/a.py:4", 1, 1536, "Net.head", "Do not roll."),
    ]
    assert str(Report(worst_first(entries))).splitlines() == [
        "eagerlayout: 3 fusions, 1 restore, 2 flushes",
        "",
        "kind     count    bytes  op    detail              source       module",
        "restore      1  1.5 KiB  roll  no rule             a.py:4       Net.head",
        "flush        2     12 B        the block was left  a.py:3",
        "fusion       3  3.0 MiB        fused_add           a.py:2 (+1)",
        "",
        "What to change:",
        "- a.py:4 in Net.head: no rule. Do not roll.",
    ]


def test_the_table_stays_short():
    report = Report([Entry("restore", "", "reason", f"a.py:{line}", 1, 1) for line in range(100)])
    assert str(report).endswith(f"and {100 - ROWS_PER_KIND} more")


def test_memory_is_bounded(forced, monkeypatch):
    monkeypatch.setattr(explain, "MAX_ENTRIES", 4)
    with eagerlayout.explain() as report, eagerlayout.enable():
        for number in range(20):
            eval(compile("hidden_activation().detach().numpy()", f"cell{number}", "eval"))
    assert len(report.entries) <= 4 + len({entry.kind for entry in report.entries})
    assert sum(entry.count for entry in of_kind(report, "restore")) == 20


def test_an_exception_ends_the_recording(forced):
    with pytest.raises(KeyError), eagerlayout.explain() as report, eagerlayout.enable():
        hidden_activation()
        raise KeyError
    assert of_kind(report, "convolution")
    assert not process.current()._listeners


def notes_for(**options):
    with eagerlayout.explain() as report, eagerlayout.enable(**options):
        torch.ones(2, 2) @ torch.ones(2, 2)
    return " ".join(report.notes)


def test_says_when_it_was_not_enabled():
    with eagerlayout.explain() as report:
        hidden_activation()
    assert "was not enabled" in str(report)


def test_says_when_it_is_switched_off(monkeypatch):
    monkeypatch.setenv("EAGERLAYOUT", "0")
    assert "EAGERLAYOUT=0" in notes_for()


def test_says_when_it_could_not_start(monkeypatch):
    monkeypatch.setattr(process, "_started", True)
    monkeypatch.setattr(process, "_runtime", None)
    assert "C++ compiler" in notes_for()


def test_says_why_nothing_was_fused(monkeypatch):
    assert "fusion is switched off" in notes_for(fusion=False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    assert "No ops were fused" not in notes_for()
    monkeypatch.setattr(cpp, "find", lambda: None)
    assert "need a C++ compiler" in notes_for()
    monkeypatch.setenv("EAGERLAYOUT_CPU_KERNELS", "0")
    assert "kernels for the CPU are switched off" in notes_for()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(pool, "available", lambda: False)
    assert "Triton is not installed" in notes_for()


def test_says_when_there_was_nothing_to_gain(device):
    x = torch.ones(2, 2, device=device)
    # The first call with these sizes waits for the launch thread, which the report would blame.
    for _ in range(2):
        with eagerlayout.explain() as report, eagerlayout.enable():
            x @ x
    assert "nothing to gain" in str(report)


@pytest.mark.gpu
def test_says_when_kernels_are_still_compiling():
    def explained():
        with eagerlayout.explain() as report, eagerlayout.enable():
            x.atan().erf().tan().sum().item()
        return str(report)

    x = torch.randn(1024, 1024, device="cuda")
    assert "still compiling" in explained()
    eagerlayout.wait_for_kernels()
    assert "still compiling" not in explained()


def test_does_not_start_the_runtime():
    run_python("""
        import eagerlayout
        with eagerlayout.explain():
            pass
        assert eagerlayout.runtime.process.current() is None
    """)
