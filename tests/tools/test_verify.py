import copy
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import eagerlayout
from eagerlayout.ir.scalar import Function
from eagerlayout.lowering import elementwise, table
from eagerlayout.lowering.strides import Strides
from eagerlayout.ops.pointwise import of_self
from eagerlayout.runtime import process
from eagerlayout.runtime.mode import Mode
from tests.support import EXACT, LOOSE, assert_same, state_of

aten = torch.ops.aten


def next_line():
    return f"{__file__}:{sys._getframe(1).f_lineno + 1}"


@pytest.fixture
def plant():
    """Replaces a pointwise row for one test."""
    tables = [(each, dict(each)) for each in (table.ROWS, elementwise.POINTWISE)]
    extension = process.start().extension

    def replace(op, formula, **fields):
        elementwise.pointwise(op, formula, **fields)
        extension.forget_rules()

    yield replace
    for each, saved in tables:
        each.clear()
        each.update(saved)
    extension.forget_rules()


def small_net(device):
    return nn.Sequential(
        nn.Conv2d(8, 8, 3, padding=1),  # Before a batch norm, the bias's gradient is all rounding error.
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 8, 1),
        nn.Dropout(0.25),
        nn.Flatten(),
        nn.LayerNorm(128),
        nn.GELU(),
        nn.Linear(128, 5),
    ).to(device)


def train(model, device, dtype=None):
    torch.manual_seed(1)
    x, target = torch.randn(4, 8, 8, 8, device=device), torch.randint(5, (4,), device=device)
    with torch.autocast(device, dtype, enabled=dtype is not None):
        loss = F.cross_entropy(model(x), target)
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.1, foreach=True).step()
    return loss


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
def test_a_training_step_passes(device, dtype, request):
    if dtype:
        request.getfixturevalue("without_onednn")
    model = small_net(device)
    with eagerlayout.verify() as result:
        train(model, device, dtype)
    stats = eagerlayout.stats()
    assert result.checked > 20 and stats.hidden_convs and stats.launches
    assert "agree with stock eager" in str(result)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_folded_inference_passes(device, dtype):
    model = small_net(device).eval()
    model[0].bias.data += 20
    model[1].running_mean += 20
    with eagerlayout.verify(), torch.inference_mode(), torch.autocast(device, dtype, enabled=bool(dtype)):
        model(torch.randn(4, 8, 8, 8, device=device))
    assert eagerlayout.stats().folds


def test_the_step_has_its_usual_effects_once(device):
    def effects(model):
        loss = train(model, device)
        versions = [parameter._version for parameter in model.parameters()]
        return loss, dict(model.state_dict()), versions, torch.rand(4, device=device)

    model = small_net(device)
    want = effects(copy.deepcopy(model))
    model = copy.deepcopy(model)
    with eagerlayout.verify():
        got = effects(model)
    assert_same(got, want, **LOOSE)


def test_chains_stay_pending(device):
    with eagerlayout.explain() as report, eagerlayout.verify():
        y = torch.randn(8, device=device).sin().neg().exp()
        assert state_of(y) == "pending"
    assert "fused_sin_neg_exp" in report.kernels


def test_awkward_arguments_pass(device):
    def program():
        x = torch.randn(4, 6, device=device)
        y = x * 2
        y.add_(y)
        y[:, ::2].mul_(x[:, 1::2])
        special = torch.tensor([0.0, -1.0, torch.inf, torch.nan], device=device)
        z = torch.randn(3, 3, dtype=torch.complex64, device=device)
        return (
            y,
            x[:1].expand(4, 6) + 1,
            torch.add(x, y, out=torch.empty(0, device=device)),
            x[:0].relu(),
            special.log(),
            special.relu(),
            (x > 0).sum(),
            x.to("meta").shape,
            torch.linalg.pinv(z) * 2,
        )

    want = program()
    torch.manual_seed(0)
    with eagerlayout.verify():
        got = program()
    assert_same(got, want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_names_the_first_wrong_expression(device, plant, dtype):
    plant(aten.sigmoid.default, lambda self: 1 / (1 + Function.EXP(-0.5 * self)))
    plant(aten.neg.default, lambda self: self)
    x = torch.randn(8, 8, device=device, dtype=dtype)
    with (
        pytest.raises(eagerlayout.VerificationError, match="beyond tolerance") as caught,
        eagerlayout.verify(),
    ):
        y = x * 2
        line = next_line()
        y = y.sigmoid()
        y.neg()
    assert (caught.value.op, caught.value.source) == ("aten::sigmoid", line)
    with eagerlayout.enable(skip=caught.value.op), eagerlayout.verify():
        (x * 2).sigmoid()


def test_finds_a_small_error_in_place(device, plant):
    plant(aten.mul.Tensor, lambda self, other: self * other * 1.005, affine={"self": None, "other": None})
    with pytest.raises(eagerlayout.VerificationError, match=r"aten::mul_\.Tensor"), eagerlayout.verify():
        torch.randn(64, device=device).sin().mul_(3)


def test_finds_a_wrong_step(device, plant):
    plant(aten.floor.default, of_self(Function.RINT), exact=True)
    with pytest.raises(eagerlayout.VerificationError, match="aten::floor"), eagerlayout.verify():
        torch.randn(256, device=device, dtype=torch.bfloat16).floor()


def test_finds_a_wrong_stride_rule_and_not_its_consequence(device, plant):
    plant(aten.sin.default, of_self(Function.SIN), strides=Strides.CONTIGUOUS)
    message = r"strides \(4, 1\), but in eager \(1, 6\)"
    with pytest.raises(eagerlayout.VerificationError, match=message), eagerlayout.verify():
        torch.randn(4, 6, device=device).t().sin().t().view(-1)


def test_finds_a_wrong_fold(forced, plant):
    plant(aten.abs.default, of_self(Function.ABS), affine={"self": None})
    conv = nn.Conv2d(8, 8, 3)
    with (
        pytest.raises(eagerlayout.VerificationError, match="aten::abs"),
        eagerlayout.verify(),
        torch.no_grad(),
    ):
        conv(torch.randn(2, 8, 8, 8)).abs()


def test_finds_a_wrong_backward(device, plant):
    plant(aten.tanh_backward.default, lambda grad_output, output: grad_output * (1 - output))
    x = torch.randn(8, device=device, requires_grad=True)
    with pytest.raises(eagerlayout.VerificationError) as caught, eagerlayout.verify():
        loss = x.tanh().sum()
        line = next_line()
        loss.backward()
    assert (caught.value.op, caught.value.source) == ("aten::tanh_backward", f"{line} (TanhBackward0)")


@torch.library.custom_op("verify_test::by_memory_order", mutates_args=())
def by_memory_order(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided([x.numel()], [1]).clone()


@torch.library.custom_op("verify_test::add_noise", mutates_args=())
def add_noise(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand(x.shape)


def test_finds_a_wrong_constraint_on_a_custom_op(forced):
    eagerlayout.register_layout_constraint(by_memory_order, "channels_last")
    with pytest.raises(eagerlayout.VerificationError, match="by_memory_order"), eagerlayout.verify():
        by_memory_order(torch.randn(2, 4, 3, 3))


def test_a_random_op_draws_once(forced):
    def program():
        torch.manual_seed(0)
        return add_noise(torch.ones(2, 3)), torch.rand(3)

    eagerlayout.register_layout_constraint(add_noise, "contiguous")
    with eagerlayout.verify() as result:
        got = program()
    assert result.checked
    assert_same(got, program(), **EXACT)


def test_the_programs_exceptions_pass_through(forced):
    with pytest.raises(RuntimeError, match="must match the size"), eagerlayout.verify():
        torch.ones(2) + torch.ones(3)
    assert Mode.checker is None


def test_another_mode_sees_each_op_once(forced):
    x = torch.ones(4, 4)
    with (
        FlopCounterMode(display=False) as counter,
        pytest.warns(match="checked nothing"),
        eagerlayout.verify(),
    ):
        x @ x
    assert counter.get_total_flops() == 2 * 4**3


def test_blocks_nest_and_cover_enabled_threads(forced):
    x = torch.ones(2)
    with eagerlayout.verify() as outer:
        with eagerlayout.verify() as inner:
            x.sin()
        thread = threading.Thread(target=eagerlayout.enable(lambda: x.cos()))
        thread.start()
        thread.join()
    assert (inner.checked, outer.checked) == (1, 2)


def test_warns_when_switched_off(monkeypatch):
    monkeypatch.setenv("EAGERLAYOUT", "0")
    with pytest.warns(RuntimeWarning, match="checked nothing"), eagerlayout.verify():
        torch.ones(2).sin()


@pytest.mark.gpu
def test_waits_for_a_kernel_that_is_compiling(plant):
    plant(aten.cos.default, of_self(Function.SIN))
    with pytest.raises(eagerlayout.VerificationError, match="aten::cos"), eagerlayout.verify():
        torch.randn(1024, 1024, device="cuda").cos()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small"])
def test_no_false_alarm_on_a_real_model(name, dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    model = pytest.importorskip("torchvision").models.get_model(name).cuda()
    x, target = torch.randn(16, 3, 128, 128, device="cuda"), torch.randint(1000, (16,), device="cuda")
    with eagerlayout.verify(), torch.autocast("cuda", dtype, enabled=dtype is not None):
        F.cross_entropy(model(x), target).backward()
        with torch.no_grad():
            model.eval()(x)
    assert eagerlayout.stats().launches
