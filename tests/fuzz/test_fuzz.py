import contextlib
import os
import sys

import pytest

import eagerlayout
from tests import processes
from tests.fuzz.compare import first_difference
from tests.fuzz.draft import Draft, Unsuitable
from tests.fuzz.layers import generate_layer
from tests.fuzz.machine import Machine
from tests.fuzz.programs import MODES, generate, shrink
from tests.fuzz.worker import Crash, Worker


def use_mode(monkeypatch, mode):
    for name, value in MODES[mode].items():
        monkeypatch.setenv(name, value)


def only_with_eagerlayout(statement):
    return f"if enable.__module__.startswith('eagerlayout'): {statement}"


def run_seeds(seeds, device, mode):
    for seed in seeds:
        program = generate(seed, device, mode)
        if difference := first_difference(program, device):
            program = shrink(program, lambda shorter: first_difference(shorter, device))
            pytest.fail("\n".join([f"seed {seed}: {difference.text}", "Shrunk to:", *program]))


@pytest.mark.parametrize(
    ("device", "mode", "seeds", "counters"),
    [
        ("cpu", "default", range(50), ["hidden_convs", "folds"]),
        ("cpu", "forced", range(200), ["hidden_convs", "folds", "replays"]),
        ("cpu", "compiled", range(3000, 3025), ["hidden_convs", "launches"]),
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
    run_seeds(seeds, device, mode)
    for name in counters:
        assert getattr(eagerlayout.stats(), name) > 0, name


@pytest.mark.parametrize("first", [2000, 2010])
def test_no_program_can_tell_a_slow_launch_thread(device, slow_thread, first):
    slow_thread.test_launch_thread(True, 2000)
    run_seeds(range(first, first + 10), device, "interpreted" if device == "cpu" else "forced")
    assert eagerlayout.stats().queued > 100


@pytest.mark.parametrize(
    ("device", "seeds"),
    [
        ("cpu", range(1000)),
        *(pytest.param("cuda", range(n, n + 12), marks=pytest.mark.gpu) for n in range(0, 48, 12)),
    ],
    ids=str,
)
def test_no_layer_with_odd_operands_can_tell(forced, device, seeds):
    for seed in seeds:
        program = generate_layer(seed, device)
        assert first_difference(program, device) is None, "\n".join([f"seed {seed}:", *program])
    assert eagerlayout.stats().hidden_convs > 0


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
        only_with_eagerlayout(fault),
    ]
    assert first_difference(program, "cpu").kind == kind
    assert "unrelated = x.sin()" not in shrink(program, lambda shorter: first_difference(shorter, "cpu"))


ROUNDED_OTHERWISE = {
    "shifts that all but cancel are folded": """
        x = data(402, (2, 2, 1, 1), torch.float64).div(2).relu()
        y = F.conv2d(x, data(708, (2, 2, 3, 3), torch.float64).div(5), padding=1)
        y = y + data(651, (2, 1, 1), torch.float64)
        y = y - data(599, (2, 1, 1), torch.float64, positive=True)
        y.relu_()
    """,
    "a norm sums many equal terms": """
        x = F.conv2d(data(0, (3, 1, 4, 4), torch.float64), data(1, (3, 1, 1, 1), torch.float64))
        y = F.batch_norm(F.pad(x + 3, (16, 16, 16, 16)), None, None, training=True)
    """,
    "a norm magnifies the error in the mean of equal values": """
        x = data(0, (4, 1, 10, 65), torch.float64)
        x[0] = 1
        y = F.instance_norm(x - 0.3, None, None, None, data(62, (1,), torch.float64).requires_grad_())
    """,
    "the sum in a log_softmax near zero is one bit off": """
        x = data(0, (1, 7), torch.float64)
        x[:, -1] += 8
        y = x.log_softmax(-1).max()
        if enable.__module__.startswith('eagerlayout'): y.data.add_(2.0**-52)
    """,
    "a softmax sums many equal terms": """
        x = data(0, (4000, 2), torch.float64).clamp(min=2)
        y = (x * 2 - 4).div(8).softmax(0)
    """,
    "a gradient is summed through a foreach write to a view": """
        shift = data(663, (), torch.float64).requires_grad_()
        x = data(505, (2, 8, 3, 6), torch.float64)[1:, 4:, 1]
        torch._foreach_add_([x], [shift])
        x.backward(data(151, (1, 4, 6), torch.float64))
        y = shift.grad
    """,
}


@pytest.mark.parametrize("name", ROUNDED_OTHERWISE)
def test_rounding_is_excused_but_an_error_in_the_tenth_digit_is_not(forced, name):
    program = ["enter(enable())", *(line.strip() for line in ROUNDED_OTHERWISE[name].strip().splitlines())]
    assert first_difference(program, "cpu") is None
    fault = only_with_eagerlayout("y.data.mul_(1 + 1e-10)")
    assert first_difference([*program, fault], "cpu").kind == "values"


def test_bfloat16_rounding_in_a_float32_gradient_is_excused_but_a_larger_error_is_not(forced):
    program = [
        "enter(enable())",
        "x = data(486, (2, 1, 8), torch.float32).requires_grad_()",
        "F.glu(x.erf().sum((0, 1)).bfloat16()).backward(data(90, (4,), torch.bfloat16))",
    ]
    assert first_difference(program, "cpu") is None
    assert eagerlayout.stats().replays > 0
    fault = only_with_eagerlayout("x.grad.data.mul_(1.5)")
    assert first_difference([*program, fault], "cpu").kind == "values"


def test_a_value_on_which_eager_disagrees_with_itself_excuses_no_other(forced):
    program = ["enter(enable())", "import time", "see(time.monotonic_ns())", "y = torch.ones(3) * 2"]
    assert first_difference(program, "cpu") is None
    fault = only_with_eagerlayout("y = y * 1.001")
    assert "y at the end" in first_difference([*program, fault], "cpu").text


def test_strides_are_excused_only_if_an_idle_mode_gives_the_same(forced):
    program = [
        "enter(enable())",
        "x = data(0, (3, 3, 2, 3), torch.float32).requires_grad_().movedim(1, -1)",
        "y = torch.autograd.grad(x.max(), x)[0]",
    ]
    assert first_difference(program, "cpu") is None
    fault = only_with_eagerlayout("y = y.mT.contiguous().mT")
    assert first_difference([*program, fault], "cpu").kind == "metadata"


@pytest.fixture
def draft():
    """A program that has so far made an image and a 1x1 weight."""
    draft = Draft(0)
    with Machine("cpu") as machine:
        draft.begin(machine, large=False)
        draft.emit("last = lambda t: t.contiguous(memory_format=torch.channels_last)")
        draft.emit("x = data(0, (2, 3, 6, 4), torch.float32).requires_grad_()")
        draft.emit("weight = data(1, (3, 3, 1, 1), torch.float32).requires_grad_()")
        yield draft


@pytest.mark.parametrize(
    ("layer", "faulty"),
    [
        ("F.conv2d(last(x), weight, stride=2)", True),
        ("F.conv2d(last(x), weight.detach(), stride=2)", False),
        ("F.conv2d(last(x), weight)", False),
        ("F.conv2d(x, weight, stride=2)", False),
        ("F.instance_norm(x[:1])", True),
        ("F.instance_norm(x)", False),
        ("F.batch_norm(x[:1], None, None, training=True)", False),
        ("F.batch_norm(last(x), None, None, weight.flatten()[::3], training=True)", True),
        ("F.batch_norm(x, None, None, weight.flatten()[::3], training=True)", False),
        ("F.layer_norm(x.repeat(8, 1, 1, 1).bfloat16(), (4,), x[0, 0, 0].bfloat16())", True),
        ("F.layer_norm(x.bfloat16(), (4,), x[0, 0, 0].bfloat16())", False),
        ("F.layer_norm(x.repeat(8, 1, 1, 1), (4,), x[0, 0, 0])", False),
    ],
)
def test_a_backward_pass_is_left_out_only_if_eager_gets_it_wrong(draft, layer, faulty):
    draft.emit(f"y = {layer}")
    with pytest.raises(Unsuitable) if faulty else contextlib.nullcontext():
        assert draft.emit("y.backward(last(torch.ones_like(y)))")


def test_a_dropped_backward_does_not_hide_the_fault_from_the_next(draft):
    draft.emit("y = F.conv2d(last(x), weight, stride=2).sin()")
    for _ in range(2):
        with pytest.raises(Unsuitable):
            draft.emit("y.sum().backward()")
    assert draft.emit("weight.sum().backward()")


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
