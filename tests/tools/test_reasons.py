"""`explain()` lists every op that ran unfused, with a reason that is true and a remedy that works."""

import contextlib
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import eagerlayout
from eagerlayout.lowering.reasons import Reason
from eagerlayout.runtime import process
from eagerlayout.tools.remedies import _NEEDS_MEMORY, _WRITES_AT_ONCE, REMEDIES
from tests.cpp_sources import CSRC, cpp
from tests.lazy import hidden, pending, plain
from tests.networks import conv, images
from tests.processes import REPOSITORY
from tests.support import state_of

pytestmark = pytest.mark.usefixtures("forced")


def explained(program, **options):
    with eagerlayout.explain() as report, eagerlayout.enable(**options):
        program()
    return report


def of_kind(report, *kinds):
    return [entry for entry in report.entries if entry.kind in kinds]


def reasons(report, op):
    return {entry.detail for entry in of_kind(report, "fallback") if entry.op.split(".")[0] == f"aten::{op}"}


def test_lists_each_op_that_cuts_a_chain_by_bytes():
    x, index = plain("cpu", (64, 64)), torch.arange(4)

    def program():
        x.sin().sort().values.cos()
        x.sin().cumsum(0).cos()
        x.sin().norm(3).cos()
        x.sin().take(index).cos()

    report = explained(program)
    assert [(entry.op, entry.bytes) for entry in of_kind(report, "fallback")] == [
        ("aten::sort", 4 * x.nbytes),
        ("aten::cumsum", 2 * x.nbytes),
        ("aten::linalg_vector_norm", x.nbytes + 4),
        ("aten::take", 2 * x.take(index).nbytes),
    ]
    assert "4 fallbacks" in str(report)


def test_the_table_leaves_out_no_unfused_op():
    x = plain("cpu", (8, 8))
    names = ["cumsum", "cumprod", "cummax", "cummin", "sort", "logcumsumexp", "mode"]
    table = str(explained(lambda: [getattr(x, name)(0) for name in names]))
    assert [name for name in names if not re.search(rf"^fallback .* {name}\b", table, re.M)] == []


def test_views_and_allocations_are_not_listed():
    x = plain("cpu", (8, 8))
    assert not explained(
        lambda: (x.t()[1:].unsqueeze(0).detach(), torch.empty_like(x), x.view(torch.int32))
    ).entries


@pytest.mark.parametrize(("fusion", "reason"), [(False, Reason.FUSION_OFF), (True, Reason.TOO_SMALL)])
def test_lists_ops_on_plain_tensors_that_are_not_deferred(cpu_kernels, monkeypatch, fusion, reason):
    monkeypatch.delenv("EAGERLAYOUT_FORCE")
    x = plain("cpu", (8, 8))
    report = explained(lambda: (x + x).relu(), fusion=fusion)
    assert reasons(report, "add") == reasons(report, "relu") == {reason.value}


def test_a_matmul_takes_its_fast_path_while_it_is_explained(cpu_kernels, monkeypatch):
    monkeypatch.delenv("EAGERLAYOUT_FORCE")
    x = plain("cpu", (128, 128))
    with eagerlayout.enable():
        usual = state_of(F.linear(x, x))
    with eagerlayout.explain() as report, eagerlayout.enable():
        assert state_of(F.linear(x, x)) == usual
    assert [(entry.kind, entry.bytes) for entry in report.entries] == [("library", 3 * x.nbytes)]


CASES = [
    ("cumsum", Reason.NO_LOWERING, lambda x: x.cumsum(0)),
    (
        "_foreach_add",
        "its tensors differ in dtype, device or layout, or a scalar does not fit float32",
        lambda x: torch._foreach_add([x, x.double()], 1),
    ),
    ("_foreach_add_", "its tensors are parts of larger ones", lambda x: torch._foreach_add_(x.unbind(), 1)),
    ("var", Reason.TOO_FEW, lambda x: x[:1].var(0)),
    ("constant_pad_nd", Reason.CROPS, lambda x: F.pad(x, (-1, 1))),
    ("constant_pad_nd", Reason.INTEGER_FILL, lambda x: F.pad(x.long(), (0, 1), value=-100)),
    ("floor_divide", Reason.DIVISOR, lambda x: x.long() // torch.full_like(x, 3, dtype=torch.long)),
    ("floor_divide", Reason.NUMBER, lambda x: x.long() // -1),
    ("add_", Reason.IN_PLACE, lambda x: x[:, :8].add_(1)),
    ("add", Reason.RESIZES, lambda x: torch.add(x, x, out=torch.empty(1))),
    ("cat", Reason.NO_GAIN, lambda x: torch.cat([plain("cpu"), plain("cpu")])),
    ("cat", Reason.DTYPE, lambda x: torch.cat([x, x, x, x, x.double()])),
    ("avg_pool2d", Reason.OVERLAPPING_WINDOWS, lambda x: F.avg_pool2d(x, 3, 1)),
    (
        "native_group_norm",
        Reason.NOT_ROW_MAJOR,
        lambda x: F.group_norm(x.to(memory_format=torch.channels_last), 2),
    ),
    ("sum", Reason.RANK, lambda x: x[0, 0, 0, 0].sum()),
    ("sin", "an argument is empty", lambda x: x[:0].sin()),
    ("sin", Reason.DTYPE, lambda x: x.cfloat().sin()),
]


@pytest.mark.filterwarnings("ignore:var", "ignore:An output with one or more elements")
@pytest.mark.parametrize(("op", "reason", "program"), CASES, ids=[case[0] for case in CASES])
def test_gives_the_reason_of_the_guard_that_failed(op, reason, program):
    assert reasons(explained(lambda: program(pending("cpu"))), op) == {getattr(reason, "value", reason)}


def test_names_the_option_that_is_in_the_way():
    def program():
        pending("cpu").softmax(-1)

    assert reasons(explained(program, exact=True), "_softmax") == {Reason.INEXACT.value}
    assert reasons(explained(program, skip=["softmax"]), "softmax") == {Reason.SKIPPED.value}
    assert not reasons(explained(program), "_softmax")


def test_does_not_blame_exact_for_a_checkpoint():
    x = plain("cpu").requires_grad_()
    report = explained(lambda: checkpoint(lambda x: x.softmax(-1), x, use_reentrant=False))
    assert reasons(report, "_softmax") == {Reason.RECOMPUTED.value}


def test_names_another_dispatch_mode():
    x = plain("cpu")
    with FlopCounterMode(display=False):
        report = explained(x.sin)
    assert reasons(report, "sin") == {"another dispatch mode is on"}


def test_weights_from_safetensors(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    model, x = nn.LayerNorm(64), plain("cpu", (64, 64))
    safetensors.save_file(model.state_dict(), tmp_path / "weights")
    model.load_state_dict(safetensors.load_file(tmp_path / "weights"), assign=True)

    def costs():
        return of_kind(explained(lambda: model(x).sin()), "snapshot")

    (cost,) = costs()
    assert cost.detail == "an input's memory belongs to a file, numpy or another owner"
    exec(re.search("`(.*)`", cost.remedy)[1], {"model": model})
    assert not costs()


def test_a_write_and_a_taken_address_are_told_apart():
    def snapshots(disturb):
        x = plain("cpu")
        return [entry.detail for entry in of_kind(explained(lambda: (x.sin(), disturb(x))), "snapshot")]

    assert snapshots(lambda x: x.uniform_()) == ["written in place"]
    assert snapshots(lambda x: x.data_ptr()) == ["its memory was asked for"]
    assert snapshots(lambda x: x.numpy()) == [
        "numpy, native code or an uncovered op asked for an input's memory"
    ]


def test_an_input_whose_address_was_taken_is_read_at_once():
    x = plain("cpu")
    process.start()
    x.data_ptr()
    (flush,) = of_kind(explained(x.sin), "flush")
    assert flush.detail == "the program has taken an input's address"


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_an_optimizer_that_could_be_fused(options):
    weight = plain("cpu").requires_grad_()
    weight.grad, _alias = plain("cpu"), weight.detach()
    optimizer = torch.optim.AdamW([weight], **options)
    entries = of_kind(explained(lambda: optimizer.step(lambda: weight.cumsum(0))), "fallback")
    places = {(entry.op == "aten::cumsum", entry.module) for entry in entries}
    assert places == {(False, "AdamW.step()"), (True, "")}
    advised = {entry.module for entry in entries if "fused=True" in entry.remedy}
    assert advised == (set() if "fused" in options else {"AdamW.step()"})


def test_a_custom_op_that_restores_its_input():
    with torch.library._scoped_library("explained", "DEF") as library:
        library.define("total(Tensor x) -> Tensor")
        library.impl("total", lambda x: x.sum(), "CPU")
        op = torch.ops.explained.total.default
        with eagerlayout.enable():
            op(plain("cpu"))
        (restore,) = of_kind(report := explained(lambda: op(hidden("cpu"))), "restore")
        assert "register_layout_constraint()" in restore.remedy
        assert [entry.detail for entry in of_kind(report, "fallback")] == [Reason.CUSTOM_OP.value]
        eagerlayout.register_layout_constraint(op, "contiguous")
        assert "register_layout_constraint()" not in str(explained(lambda: op(hidden("cpu"))))


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_backward_pass_outside_the_block(device, is_inside):
    layer, x = conv(device), images(device)
    with eagerlayout.explain() as report:
        with eagerlayout.enable():
            loss = layer(x).sin().sum()
        with eagerlayout.enable() if is_inside else contextlib.nullcontext():
            loss.backward()
    uncovered = {entry.op: entry.detail for entry in of_kind(report, "uncovered")}
    if is_inside:
        assert not uncovered
    else:
        assert uncovered["aten::convolution_backward"] == Reason.BACKWARD_OUTSIDE.value
        assert "Call backward() inside the block." in str(report)


def test_work_on_a_thread_that_no_block_covers(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    x = plain("cpu")
    with ThreadPoolExecutor(1, "server") as pool:
        report = explained(lambda: pool.submit(lambda: [x.softmax(0) for _ in range(3)]).result())
        (entry,) = report.entries
        assert (entry.op, entry.count, entry.bytes) == ("aten::softmax.int", 3, 3 * x.nbytes)
        assert (entry.detail, entry.source) == (Reason.OTHER_THREAD.value, "thread server_0")
        assert "nothing to gain" not in str(report)
        report = explained(lambda: pool.submit(eagerlayout.enable(lambda: x.softmax(0))).result())
        assert not of_kind(report, "uncovered")


def test_work_beside_the_block():
    x = plain("cpu")
    with eagerlayout.explain() as report:
        with eagerlayout.enable():
            y = hidden("cpu")
        (y + x).tolist()
    assert [(entry.op, entry.detail) for entry in of_kind(report, "uncovered")] == [
        ("aten::add.Tensor", Reason.OUTSIDE.value)
    ]
    assert [entry.detail for entry in of_kind(report, "restore")] == ["it was used outside the block"]


def test_work_beside_a_suspended_generators_block():
    def generate():
        with eagerlayout.enable():
            yield

    x, generator = plain("cpu"), generate()
    with eagerlayout.explain() as report:
        next(generator)
        x.sin()
        generator.close()
    assert [(entry.kind, entry.op, entry.count) for entry in report.entries] == [
        ("uncovered", "aten::sin", 1)
    ]


def test_uncovered_ops_reach_only_the_recordings_that_were_open():
    x = plain("cpu")
    process.start()
    with eagerlayout.explain() as outer:
        x.sin()
        with eagerlayout.explain() as inner:
            x.cos()
    x.tan()
    with eagerlayout.explain() as later:
        pass
    ops = [{entry.op for entry in report.entries} for report in (outer, inner, later)]
    assert ops == [{"aten::sin", "aten::cos"}, {"aten::cos"}, set()]


class Scan(nn.Module):
    def forward(self, x):
        return x.cumsum(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Sequential(nn.Tanh(), Scan()) for _ in range(2)])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return Scan()(x).sort()


def test_names_the_module():
    report = explained(lambda: Model()(plain("cpu")).values.roll(1))
    assert {(entry.op, entry.module) for entry in of_kind(report, "fallback")} >= {
        ("aten::cumsum", "Model.blocks.0.1"),
        ("aten::cumsum", "Model.blocks.1.1"),
        ("aten::cumsum", "Model.Scan"),
        ("aten::sort", "Model"),
    }
    assert re.search(r"cumsum .* Model\.blocks\.0\.1 \(\+2\)", str(report))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("program", "ending"),
    [
        (lambda x: x.sum().item(), "to read a value or a size"),
        (lambda x: x[x > 0], "to count a mask's elements"),
        (lambda x: x.cpu(), "in a blocking copy"),
        (lambda x: torch.cuda.synchronize(), "in synchronize()"),
        (lambda x: x.__setitem__(x > 0, 0), None),
        (lambda x: x.to("cpu", non_blocking=True), None),
    ],
    ids=["item", "mask", "copy", "synchronize", "masked fill", "non-blocking copy"],
)
def test_names_the_line_that_waits_for_the_gpu(program, ending):
    x = plain("cuda")
    waits = [(entry.detail, entry.source) for entry in of_kind(explained(lambda: program(x)), "sync")]
    line = f"{__file__}:{program.__code__.co_firstlineno}"
    assert waits == ([(f"the host waits for the GPU, {ending}", line)] if ending else [])


def test_the_hook_on_synchronize_reports_its_line():
    wait = process.start().extension.before_device_synchronisation
    (entry,) = explained(lambda: wait()).entries
    assert (entry.kind, entry.source) == ("sync", f"{__file__}:{sys._getframe().f_lineno - 1}")
    assert entry.remedy


def test_no_python_runs_once_the_recording_has_ended():
    x = plain("cpu")

    def program():
        x.sin().cumsum(0).sum().item()

    explained(program)
    called = []
    with eagerlayout.enable():
        sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
        try:
            program()
        finally:
            sys.setprofile(None)
    assert called == ["program"]


def test_each_remedy_is_for_a_reason_that_is_given():
    native = "".join(cpp(path) for path in CSRC.rglob("*.cpp"))
    known = {reason.value for reason in Reason}
    assert [
        reason
        for reason in [*REMEDIES, *_WRITES_AT_ONCE, _NEEDS_MEMORY]
        if reason not in known and f'"{reason}"' not in native
    ] == []


def test_each_reason_is_used():
    sources = [path for path in (REPOSITORY / "eagerlayout").rglob("*.py") if path.name != "remedies.py"]
    used = set(re.findall(r"\bReason\.([A-Z_]+)", "".join(path.read_text() for path in sources)))
    assert used == set(Reason.__members__)
