"""`compare()`. On the CPU its clock is one that the step itself moves."""

import itertools
import runpy
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import eagerlayout
from bench.harness.variants import VARIANTS
from bench.jobs.catalog import JOBS
from bench.jobs.common import leave_group
from eagerlayout.runtime import blocks
from eagerlayout.tools import compare, gpu_use
from eagerlayout.tools.comparison import Comparison, Measurement
from tests.processes import REPOSITORY
from tests.support import state_of

MIB = 2**20
NOTHING_DONE = "Nothing in this step was fused"


class Step:
    """Takes 30 ms as stock eager and 10 ms under eagerlayout, times the machine's `slowness` at that call."""

    def __init__(self):
        self.now, self.enabled, self.slowness = 0.0, [], lambda call: 1
        self.x, self.weight = torch.randn(1, 8, 4, 4), torch.randn(8, 8, 3, 3)

    def __call__(self):
        self.enabled.append(eagerlayout.is_enabled())
        self.now += (0.01 if self.enabled[-1] else 0.03) * self.slowness(len(self.enabled))
        return F.conv2d(self.x, self.weight)


@pytest.fixture
def step(forced, monkeypatch):
    step = Step()
    monkeypatch.setattr(compare, "time", types.SimpleNamespace(perf_counter=lambda: step.now))
    # Earlier tests may have used a GPU, and have left much for the collector to walk.
    monkeypatch.setattr(gpu_use, "devices", list)
    monkeypatch.setattr(compare, "gc", types.SimpleNamespace(collect=int))
    return step


def test_it_prints_both_times_and_how_often_it_ran_the_step(step, capsys):
    result = eagerlayout.compare(step)
    assert (result.stock.seconds, result.eagerlayout.seconds) == pytest.approx((0.03, 0.01))
    assert (result.speedup, result.calls, result.notes) == (pytest.approx(3), len(step.enabled), ())
    assert capsys.readouterr().out.splitlines() == [
        "eagerlayout.compare: running the step at least 50 times, with all its effects",
        "                 step",
        "stock eager  30.00 ms",
        "eagerlayout  10.00 ms",
        f"Speed-up: 3.00x, faster (3.00x to 3.00x in 7 of 9 rounds; the step ran {result.calls} times)",
        "The step ran on the CPU, where peak memory is not measured.",
    ]
    assert not eagerlayout.is_enabled()


def test_it_never_runs_the_step_less_often_than_it_says(step):
    assert eagerlayout.compare(step, steps=1).calls == len(step.enabled) == 50


@pytest.mark.parametrize(
    "slowness",
    [
        lambda call: 100 if call <= 12 else 1,
        lambda call: 5 if call > 60 else 1,
        lambda call: 1 + 50 * (call == 45),
    ],
    ids=["cold start", "another job starts", "one stall"],
)
def test_the_figure_survives_a_busy_machine(step, slowness):
    step.slowness = slowness
    result = eagerlayout.compare(step, steps=4)
    assert (result.speedup, *result.spread) == pytest.approx((3, 3, 3))
    assert len(list(itertools.groupby(step.enabled))) > compare.ROUNDS


def test_the_stock_side_overrides_every_way_of_turning_it_on(step, switched_off_afterwards):
    eagerlayout.set_enabled(True)
    with ThreadPoolExecutor(1) as pool, eagerlayout.enable():
        for way in (step, eagerlayout.enable(step), lambda: pool.submit(step).result()):
            assert eagerlayout.compare(way, steps=1).speedup == pytest.approx(3)
        assert pool.submit(eagerlayout.is_enabled).result()
    assert eagerlayout.is_enabled()


def test_an_error_in_the_step_passes_and_leaves_nothing_switched(step, switched_off_afterwards):
    eagerlayout.set_enabled(True)
    with pytest.raises(ZeroDivisionError):
        eagerlayout.compare(lambda: 1 / 0)
    assert eagerlayout.is_enabled() and eagerlayout.enable(eagerlayout.is_enabled)()


def test_options_apply_on_top_of_the_enclosing_block(step):
    seen = set()

    def record():
        if mode := blocks.current_mode():
            seen.add((mode.settings.layout, mode.settings.folding))
        return step()

    with eagerlayout.enable(layout=False):
        eagerlayout.compare(record, steps=1, folding=False)
    assert seen == {(False, False)}


def test_each_steps_result_is_computed_before_the_next_step(step):
    results = [step.x]

    def deferring():
        assert state_of(results[-1]) != "pending"
        results.append(step() * 2)
        return results[-1]

    eagerlayout.compare(deferring, steps=2)
    assert eagerlayout.stats().hidden_convs == sum(step.enabled)


def test_ranks_run_the_same_number_of_steps_whatever_their_clocks_say(step, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    calls = eagerlayout.compare(step).calls
    step.slowness = lambda call: 100
    assert eagerlayout.compare(step).calls == calls


def test_notes_say_what_makes_the_figure_mislead(step):
    def notes(function, **options):
        return " ".join(eagerlayout.compare(function, steps=1, **options).notes)

    def drops_its_result():
        step()

    def changes():
        y = step()
        for _ in range(len(step.enabled) // 10):
            y = y.sin()
        return y

    assert "returned None" in notes(drops_its_result)
    assert "new kernels" in notes(changes)
    assert NOTHING_DONE in notes(step, skip="conv2d")
    with eagerlayout.explain():
        assert "was recording" in notes(step)


def test_it_refuses_before_it_runs_the_step(step, monkeypatch):
    with pytest.raises(TypeError, match="lambda: model"):
        eagerlayout.compare(torch.nn.ReLU())
    with pytest.raises(ValueError, match="positive integer"):
        eagerlayout.compare(step, steps=0)
    with pytest.raises(TypeError, match="unknown option"):
        eagerlayout.compare(step, fuse=True)
    with torch.autograd.profiler.profile(), pytest.raises(RuntimeError, match="profiler"):
        eagerlayout.compare(step)
    monkeypatch.setenv("EAGERLAYOUT", "0")
    with pytest.raises(RuntimeError, match="EAGERLAYOUT=0"):
        eagerlayout.compare(step)
    assert step.enabled == []


@pytest.mark.parametrize(
    ("rounds", "verdict"),
    [
        ((1, 1, 1, 1, 9), "2.00x, faster (2.00x to 2.00x"),
        ((1, 4, 4, 5, 5), "0.50x, slower (0.40x to 0.50x"),
        ((1, 1, 1.6, 4, 4), "1.25x, no clear difference (0.50x to 2.00x"),
    ],
)
def test_the_verdict_follows_the_spread(rounds, verdict):
    sides = (Measurement(each, None, None) for each in ((2,) * 5, rounds))
    assert verdict in str(Comparison(*sides, 50, ()))


def test_a_gpus_table_has_memory_and_each_sides_limit():
    stock, ours = Measurement((0.02,) * 9, 2048 * MIB, 0.0201), Measurement((0.01,) * 9, 900 * MIB, 0.006)
    lines = str(Comparison(stock, ours, 50, ())).splitlines()
    assert lines[:3] == [
        "                 step  peak memory  GPU busy     limit",
        "stock eager  20.00 ms    2,048 MiB      100%   the GPU",
        "eagerlayout  10.00 ms      900 MiB       60%  the host",
    ]
    assert lines[-1].startswith("The host is the limit")


def test_kernels_that_overlap_count_once():
    assert gpu_use.covered([(5, 9), (0, 2), (1, 3), (6, 7)]) == 7


@pytest.fixture
def no_group_left_behind(monkeypatch):
    for backend in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{backend}_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    yield
    leave_group()


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("name", JOBS)
def test_it_answers_for_each_job(name, device, no_group_left_behind):
    """The job's step enters a block of its own, which the stock side must override."""
    job, counted = JOBS[name].make_step(VARIANTS["eagerlayout"](), torch.device(device), small=True), set()

    def watched():
        before = eagerlayout.stats()
        result = job()
        after = eagerlayout.stats()
        if (after.launches, after.hidden_convs) != (before.launches, before.hidden_convs):
            counted.add(eagerlayout.is_enabled())
        return result

    result = eagerlayout.compare(watched, steps=1)
    assert False not in counted
    assert (NOTHING_DONE in str(result)) == (not counted)
    if device == "cuda":
        assert counted or JOBS[name].captures_graphs
        assert all(side.peak_bytes and side.limit for side in (result.stock, result.eagerlayout))


@pytest.mark.gpu
@pytest.mark.parametrize("waits", [False, True], ids=["runs ahead", "calls item"])
def test_a_step_of_large_kernels_is_limited_by_the_gpu_and_timed_to_their_end(waits):
    x = torch.randn(8192, 8192, device="cuda")

    def step():
        y = (x @ x).sum()
        return y.item() if waits else y

    result = eagerlayout.compare(step, steps=2)
    assert (result.stock.limit, result.eagerlayout.limit) == ("gpu", "gpu")
    # A clock that stopped before the kernels did would make the step far shorter than they are.
    assert all(side.seconds > side.gpu_seconds / 4 for side in (result.stock, result.eagerlayout))


@pytest.mark.gpu
def test_a_step_of_python_is_limited_by_the_host():
    x = torch.randn(64, 64, device="cuda")
    result = eagerlayout.compare(lambda: (x @ x) * sum(range(100_000)), steps=2)
    assert (result.stock.limit, result.eagerlayout.limit) == ("host", "host")


@pytest.mark.gpu
def test_each_side_has_its_own_peak():
    x = torch.randn(16 * MIB, device="cuda")
    result = eagerlayout.compare(lambda: x.sin() * x.cos() + 1, steps=2)
    # Eager holds both factors and their product. The fused kernel writes only its result.
    assert result.stock.peak_bytes - result.eagerlayout.peak_bytes == pytest.approx(2 * x.nbytes, abs=8 * MIB)


@pytest.mark.gpu
def test_a_cpu_step_beside_an_idle_gpu_has_no_limit():
    elsewhere, x = torch.zeros(1, device="cuda"), torch.randn(8)
    result = eagerlayout.compare(lambda: x * 2, steps=1)
    assert result.eagerlayout.limit is None and result.eagerlayout.peak_bytes >= elsewhere.nbytes


def test_the_demo_compares_and_shows_both_losses(monkeypatch, capsys):
    torchvision = pytest.importorskip("torchvision")
    layers = (
        (torch.nn.Conv2d, 3, 8, 3, 8),
        (torch.nn.AdaptiveAvgPool2d, 1),
        (torch.nn.Flatten,),
        (torch.nn.Linear, 8, 1000),
    )
    monkeypatch.setattr(
        torchvision.models,
        "get_model",
        lambda _: torch.nn.Sequential(*(make(*sizes) for make, *sizes in layers)),
    )
    monkeypatch.setattr(compare, "TURN_SECONDS", 0)
    runpy.run_path(str(REPOSITORY / "examples/demo.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert "in 7 of 9 rounds" in output
    stock, ours = (float(line.split()[-1]) for line in output.splitlines() if "  loss " in line)
    assert ours == pytest.approx(stock, abs=0.02)
