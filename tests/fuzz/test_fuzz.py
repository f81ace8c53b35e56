import os
import sys

import pytest

import eagerlayout
from tests import processes
from tests.fuzz.compare import first_difference
from tests.fuzz.programs import MODES, generate, shrink
from tests.fuzz.worker import Crash, Worker


def use_mode(monkeypatch, mode):
    for name, value in MODES[mode].items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    ("device", "mode", "seeds", "counters"),
    [
        ("cpu", "default", range(50), ["hidden_convs", "folds"]),
        ("cpu", "forced", range(200), ["hidden_convs", "folds", "replays"]),
        ("cpu", "interpreted", range(1000, 1012), ["hidden_convs", "launches"]),
        *(
            pytest.param(
                "cuda", "forced", range(n, n + 8), ["hidden_convs", "launches"], marks=pytest.mark.gpu
            )
            for n in range(0, 64, 8)
        ),
    ],
    ids=lambda value: "" if isinstance(value, list) else str(value),
)
def test_no_program_can_tell(monkeypatch, device, mode, seeds, counters):
    use_mode(monkeypatch, mode)
    for seed in seeds:
        program = generate(seed, device, mode)
        if first_difference(program, device):
            program = shrink(program, lambda shorter: first_difference(shorter, device))
            pytest.fail("\n".join([f"seed {seed}: {first_difference(program, device).text}", *program]))
    for name in counters:
        assert getattr(eagerlayout.stats(), name) > 0, name


def test_a_seed_gives_one_program():
    assert generate(7, "cpu", "forced") == generate(7, "cpu", "forced") != generate(8, "cpu", "forced")


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("y = y * 1.001", "values"),
        ("y = y.mT.contiguous().mT", "metadata"),
        ("y = y.double()", "metadata"),
        ("y = y[9]", "error"),
        ("z.data = z.clone()", "aliasing"),
        ("z.add_(0)", "versions"),
        ("torch.rand(1)", "values"),
    ],
)
def test_a_planted_fault_is_found_and_shrunk(forced, fault, kind):
    program = [
        "enter(enable())",
        "x = data(0, (2, 3, 4, 4), torch.float32)",
        "unrelated = x.sin()",
        "y = F.conv2d(x, data(1, (3, 3, 1, 1), torch.float32))",
        "z = y[0]",
        f"if enable.__module__.startswith('eagerlayout'): {fault}",
    ]
    assert first_difference(program, "cpu").kind == kind
    assert "unrelated = x.sin()" not in shrink(program, lambda shorter: first_difference(shorter, "cpu"))


def test_a_worker_outlives_its_process():
    worker = Worker("forced")
    try:
        with pytest.raises(Crash, match="status 3"):
            worker.call(os._exit, 3)
        assert worker.call(abs, -1) == 1
    finally:
        worker.close()


@pytest.mark.slow
def test_the_command_counts_its_programs():
    command = [sys.executable, "-m", "tests.fuzz", "--programs", 20, "--workers", 2]
    last = processes.run(*command, cwd=processes.REPOSITORY).stdout.splitlines()[-1]
    assert last.startswith("20 programs")
    assert last.endswith(" 0 failed")
