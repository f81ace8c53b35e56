"""The ways in and out, and the switches of `enable()`."""

import dataclasses
import inspect
import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

import eagerlayout
from eagerlayout.config import settings
from eagerlayout.runtime import selfcheck
from tests.networks import classifier, conv_and_norm, images, loss_of
from tests.processes import run_python
from tests.support import CLOSE, EXACT, check, state_of

pytestmark = pytest.mark.usefixtures("forced")


def convolve():
    return F.conv2d(images(), torch.randn(16, 16, 3, 3, requires_grad=True))


def hides():
    return state_of(convolve()) == "hidden"


def defers():
    return state_of(torch.randn(8) * 2) == "pending"


def modes():
    return _get_current_dispatch_mode_stack()


def test_with_block_enters_a_real_dispatch_mode():
    assert not hides()
    with eagerlayout.enable():
        (mode,) = modes()
        assert isinstance(mode, TorchDispatchMode)
        assert hides()
    assert not modes()
    assert not hides()


@pytest.mark.parametrize("decorate", [eagerlayout.enable, eagerlayout.enable()], ids=["bare", "called"])
def test_decorator_covers_each_call_and_keeps_the_signature(decorate):
    @decorate
    def step(first, *, second=2):
        """One step."""
        return hides(), first, second

    assert not modes()
    assert step(1) == (True, 1, 2)
    assert step(3, second=4) == (True, 3, 4)
    assert not modes()
    assert (step.__name__, step.__doc__) == ("step", "One step.")
    assert str(inspect.signature(step)) == "(first, *, second=2)"


def test_decorated_method_may_recurse():
    class Trainer:
        @eagerlayout.enable
        def step(self, depth):
            return [*(self.step(depth - 1) if depth else []), hides() and len(modes())]

    assert Trainer().step(2) == [1, 1, 1]
    assert not modes()


def test_decorated_generator_is_off_while_it_is_suspended():
    @eagerlayout.enable
    def steps():
        yield hides()
        yield hides()

    assert [(inside, hides()) for inside in steps()] == [(True, False)] * 2


def test_what_cannot_be_decorated_is_refused():
    with pytest.raises(TypeError, match="call a model inside"):
        eagerlayout.enable(classifier())
    with pytest.raises(TypeError, match=r"got bool.*enabled=flag"):
        eagerlayout.enable(False)


def test_bad_options_are_refused_before_the_block():
    with pytest.raises(TypeError, match="unknown option 'fuse'"):
        eagerlayout.enable(fuse=False)
    with pytest.raises(TypeError, match="layout must be True or False"):
        eagerlayout.enable(layout="off")


def test_every_option_is_typed():
    fields = {field.name for field in dataclasses.fields(settings.Settings)}
    assert set(settings.Options.__annotations__) == fields - set(settings._VARIABLES)
    for function in (eagerlayout.enable, eagerlayout.set_enabled):
        assert inspect.signature(function).parameters["options"].annotation == "Unpack[Options]"


@pytest.mark.parametrize(("name", "enabled"), [("enable", True), ("disable", False)])
def test_a_bare_call_warns_at_its_line_and_names_the_fix(name, enabled):
    fix = rf"`with eagerlayout.{name}\(\):`.*`eagerlayout.set_enabled\({enabled}\)`"
    with pytest.warns(RuntimeWarning, match=fix) as caught:
        line = inspect.currentframe().f_lineno + 1
        shown_in_a_notebook = repr(getattr(eagerlayout, name)())
    assert [(each.filename, each.lineno) for each in caught] == [(__file__, line)]
    assert str(caught[0].message) in shown_in_a_notebook


def test_a_scope_that_is_used_does_not_warn():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with eagerlayout.enable(), eagerlayout.disable():
            eagerlayout.enable(hides)()
            eagerlayout.enable(exact=True)(hides)
    assert caught == []


def test_scopes_that_dynamo_traces_do_not_warn():
    script = """
        import torch, eagerlayout

        @torch.compile(backend="eager")
        def double(x):
            with eagerlayout.enable():
                return x * 2

        print(double(torch.ones(1)).item())
    """
    result = run_python(script)
    assert result.stdout == "2.0\n" and "Scope" not in result.stderr and "does nothing" not in result.stderr


@pytest.mark.parametrize("enabled", [True, False])
def test_enabled_chooses_between_enable_and_disable(enabled):
    for outer in (eagerlayout.enable(), eagerlayout.disable()):
        with outer, eagerlayout.enable(enabled=enabled):
            assert (hides(), eagerlayout.is_enabled()) == (enabled, enabled)
    assert eagerlayout.enable(enabled=enabled)(hides)() == enabled
    assert not eagerlayout.is_enabled()


def test_is_enabled_answers_for_the_running_code():
    def generator():
        with eagerlayout.enable():
            yield eagerlayout.is_enabled()
            yield eagerlayout.is_enabled()

    assert [(inside, eagerlayout.is_enabled()) for inside in generator()] == [(True, False)] * 2


def test_nested_block_leaves_the_outer_one_on():
    scope = eagerlayout.enable()
    with scope:
        with scope, eagerlayout.enable():
            assert len(modes()) == 1
        assert hides()
    assert not modes()


def test_nested_block_inherits_the_options_that_it_does_not_give():
    with eagerlayout.enable(layout=False):
        with eagerlayout.enable():
            assert (hides(), defers()) == (False, True)
        with eagerlayout.enable(skip=["mul"]):
            assert (hides(), defers()) == (False, False)
        with eagerlayout.enable(layout=True):
            assert (hides(), defers()) == (True, True)
        assert (hides(), defers()) == (False, True)


def test_exception_unwinds_every_level():
    @eagerlayout.enable(layout=False)
    def fail():
        with eagerlayout.disable():
            raise KeyError

    with eagerlayout.enable():
        with pytest.raises(KeyError):
            fail()
        assert hides()
    with pytest.raises(KeyError):
        fail()
    assert not modes()


def test_leaving_computes_what_is_pending():
    x = torch.randn(8)
    for _ in range(2):
        with eagerlayout.enable():
            y = x * 2
            assert state_of(y) == "pending"
        assert state_of(y) != "pending"
        assert torch.equal(y, x * 2)


def test_disable_as_block_and_decorator():
    with eagerlayout.enable():
        with eagerlayout.disable():
            assert not modes()
            with eagerlayout.enable():
                assert hides()
            assert not hides()
        assert not eagerlayout.disable(hides)()
        assert not eagerlayout.disable()(hides)()
        assert hides()
    with eagerlayout.disable():
        assert not hides()


def test_disable_may_use_and_change_lazy_tensors():
    def program():
        hidden = convolve().detach()
        pending = hidden * 2
        with eagerlayout.disable():
            hidden.add_(pending)
        return hidden, pending + 1

    check(program, expect="hidden_convs", tolerance=CLOSE)


@pytest.mark.parametrize("seed", range(8))
def test_scopes_that_are_reused_and_nested_at_random_restore_what_they_found(seed):
    scopes = {
        "on": eagerlayout.enable(),
        "flat": eagerlayout.enable(layout=False),
        "off": eagerlayout.disable(),
    }
    choices = random.Random(seed)

    def descend(state, depth):
        for name in choices.choices(list(scopes), k=3 if depth else 0):
            inner = "flat" if (state, name) == ("flat", "on") else name
            with scopes[name]:
                descend(inner, depth - 1)
            assert (len(modes()), defers(), hides()) == (state != "off", state != "off", state == "on")

    descend("off", 4)


def test_each_block_reads_the_variables_anew(monkeypatch):
    step, seen = eagerlayout.enable(hides), []
    for name, value in [("LAYOUT", "1"), ("LAYOUT", "0"), ("LAYOUT", "1"), ("", "0"), ("", "1")]:
        monkeypatch.setenv(f"EAGERLAYOUT_{name}".rstrip("_"), value)
        seen.append((step(), step()))
    assert seen == [(on, on) for on in (True, False, True, False, True)]


def test_threads_share_a_decorated_function():
    both_inside = threading.Barrier(2, timeout=60)

    @eagerlayout.enable
    def step(depth):
        both_inside.wait()
        return (depth == 0 or step(depth - 1)) and hides()

    def steps(_):
        return [(step(depth % 3), len(modes())) for depth in range(20)]

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(steps, range(2))) == [[(True, 0)] * 20] * 2


def test_block_covers_only_its_own_thread():
    seen = []
    with eagerlayout.enable():
        thread = threading.Thread(target=lambda: seen.append(hides()))
        thread.start()
        thread.join()
        seen.append(hides())
    assert seen == [False, True]


def test_variable_turns_it_off_whatever_the_code_says(monkeypatch):
    monkeypatch.setenv("EAGERLAYOUT", "0")
    with eagerlayout.enable(layout=True):
        assert not modes()
    assert not eagerlayout.enable(hides)()


def test_option_overrides_its_variable(monkeypatch):
    monkeypatch.setenv("EAGERLAYOUT_LAYOUT", "0")
    assert not eagerlayout.enable(hides)()
    assert eagerlayout.enable(layout=True)(hides)()


@pytest.mark.parametrize(
    ("switch", "counter"), [("layout", "hidden_convs"), ("fusion", "launches"), ("folding", "folds")]
)
def test_each_switch_turns_off_only_its_own_optimisation(device, switch, counter):
    net, x = conv_and_norm(device), images(device)
    expect = {"hidden_convs": 1, "launches": bool, "folds": 1} | {counter: 0}
    check(torch.no_grad()(lambda: net(x).tanh() * 2), expect=expect, tolerance=CLOSE, **{switch: False})


def test_exact_is_bit_identical_and_still_fuses(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)

    def program():
        model = classifier(device)
        loss = loss_of(model, device) * 2 + 1
        loss.backward()
        with torch.no_grad():
            scores = model.eval()(images(device))
        return loss, [p.grad for p in model.parameters()], (scores * 3 + 1).relu()

    check(program, expect={"hidden_convs": 0, "folds": 0, "fused_ops": bool}, tolerance=EXACT, exact=True)


@pytest.mark.parametrize(
    "op", ["mul", "aten::mul.Tensor", torch.ops.aten.mul, torch.ops.aten.mul.Tensor], ids=str
)
def test_skip_leaves_only_that_op_alone(op):
    with eagerlayout.enable(skip=[op]):
        assert not defers()
        assert state_of(torch.randn(8) + 2) == "pending"


def test_stats_are_a_snapshot_of_counts_since_the_reset(device):
    x = torch.randn(64, device=device)
    with eagerlayout.enable():
        hidden = convolve()
        eagerlayout.reset_stats()
        (x * 2 + 1).abs().tolist()
    before = eagerlayout.stats()
    assert (before.hidden_convs, before.restores, before.launches, before.fused_ops) == (0, 0, 1, 3)
    hidden.data_ptr()
    assert (before.restores, eagerlayout.stats().restores) == (0, 1)
    eagerlayout.reset_stats()
    assert not any(dataclasses.astuple(eagerlayout.stats()))


def run_twice(setup, **variables):
    """In a new process: how many convolutions two blocks hid, and the warnings, one to a line."""
    script = f"""
        import sys, warnings, torch, eagerlayout
        from eagerlayout.runtime import selfcheck
        {setup}
        conv, x = torch.nn.Conv2d(8, 8, 3), torch.randn(2, 8, 6, 6)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                with eagerlayout.enable():
                    y = conv(x).relu()
                eagerlayout.wait_for_kernels()
                assert torch.allclose(y, conv(x).relu(), atol=1e-4)
        print(eagerlayout.stats().hidden_convs)
        for warning in caught:
            if "eagerlayout" in str(warning.message):
                print(repr(warning.message))
    """
    hidden, *warned = run_python(script, EAGERLAYOUT_FORCE=1, **variables).stdout.splitlines()
    return int(hidden), warned


def test_switched_off_process_builds_nothing(tmp_path):
    assert run_twice("", EAGERLAYOUT=0, EAGERLAYOUT_CACHE_DIR=tmp_path) == (0, [])
    assert not list(tmp_path.iterdir())


def test_no_compiler_gives_one_warning_and_stock_eager(tmp_path):
    hidden, (warning,) = run_twice("", CXX=tmp_path / "c++", EAGERLAYOUT_CACHE_DIR=tmp_path, TMPDIR=tmp_path)
    assert hidden == 0
    assert "Install a C++20 compiler" in warning


def test_untested_torch_runs_if_the_self_check_passes():
    assert run_twice("selfcheck.TESTED_TORCH = ()") == (2, [])


def test_untested_torch_gives_one_warning_and_stock_eager_if_the_self_check_fails():
    wrong_results = "selfcheck._program = lambda _: ([torch.randn(4)], ['hidden', 'pending'])"
    hidden, (warning,) = run_twice(f"selfcheck.TESTED_TORCH = (); {wrong_results}")
    assert hidden == 0
    assert f"failed its self-check on torch {torch.__version__}" in warning


@pytest.mark.parametrize(
    "context",
    [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")],
    ids=["no_grad", "inference_mode", "autocast", "default_device"],
)
def test_self_check_ignores_the_callers_context_and_leaves_no_trace(context):
    random_state = torch.get_rng_state()
    with context():
        assert selfcheck.run() is None
    assert torch.equal(torch.get_rng_state(), random_state)
    assert eagerlayout.stats().hidden_convs == 0


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_self_check_ignores_the_default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        assert selfcheck.run() is None
    finally:
        torch.set_default_dtype(torch.float32)
