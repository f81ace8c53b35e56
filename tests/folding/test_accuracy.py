"""Folded weights and backend epilogues keep special values, and lose no more precision than eager does."""

import copy
import functools

import pytest
import torch
from torch import nn

import eagerlayout
from tests.networks import conv, eval_norm, images, photographs, pretrained_resnet18
from tests.support import CLOSE, HALF, assert_same, check

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SPECIAL = [float("nan"), float("inf"), float("-inf")]


def positive_block(device, dtype, kind, channels, size=3):
    """Its weights are positive, so that an infinite pixel gives an infinity and no NaN."""
    # Dilation rules out cuDNN's float32 Winograd and FFT kernels, which smear infinities even in eager.
    dilation = 2 if dtype == torch.float32 else 1
    block = nn.Sequential(
        nn.Conv2d(channels, channels, size, padding=dilation * (size // 2), dilation=dilation, device=device)
    )
    block[0].weight.abs_()
    if kind == "norm":
        block.append(eval_norm(device, channels=channels))
    return block.to(dtype)


def with_special_values(tensor):
    for position, value in enumerate(SPECIAL):
        tensor[0, position, 3 * position, 3 * position] = value
    return tensor


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", ["bias", "norm"])
@pytest.mark.parametrize("source", ["input", "input with a residual", "residual"])
@pytest.mark.parametrize(("channels", "size"), [(16, 3), (64, 3), (64, 1)])
@pytest.mark.parametrize("deterministic", [False, True], ids=["generated", "library"])
@torch.no_grad()
def test_nan_and_infinity_survive_the_relu(
    device, channels, size, source, kind, dtype, deterministic, monkeypatch
):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", deterministic)
    block = positive_block(device, dtype, kind, channels, size)
    x, residual = (torch.randn(2, channels, 8, 8, device=device, dtype=dtype) for _ in range(2))
    with_special_values(residual if source == "residual" else x)

    def program(block, x, residual):
        return (block(x) if source == "input" else block(x) + residual).relu()

    # Not the GPU's eager result: one of cuDNN's contiguous float16 kernels turns minus infinity into zero.
    want = program(copy.deepcopy(block).cpu().double(), x.cpu().double(), residual.cpu().double())
    assert want.isnan().any() and want.isinf().any()
    stock = program(block, x, residual)
    for _ in range(2):
        eagerlayout.reset_stats()
        with eagerlayout.enable():
            got = program(block, x, residual)
        assert (got.dtype, got.stride()) == (stock.dtype, stock.stride())
        assert_same(got.cpu().double(), want, **(CLOSE if dtype == torch.float32 else {**HALF, "atol": 0.1}))
        assert (eagerlayout.stats().hidden_convs, eagerlayout.stats().folds) == (1, int(kind == "norm"))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@torch.no_grad()
def test_nan_and_infinity_in_the_bias_survive_the_relu(device, dtype):
    layer, x = conv(device, dtype=dtype), images(device, dtype=dtype)
    layer.bias[:3] = torch.tensor(SPECIAL)
    check(lambda: layer(x).relu(), expect="hidden_convs", tolerance=CLOSE if dtype == torch.float32 else HALF)


def calibrated_resnet18():
    """Random weights with real statistics, for a GPU that is out of the model hub's reach."""
    model = pytest.importorskip("torchvision").models.resnet18(
        norm_layer=functools.partial(nn.BatchNorm2d, momentum=1)
    )
    model(photographs(128))
    return model.eval()


@pytest.mark.parametrize("precision", ["float32", "autocast", "bfloat16"])
@pytest.mark.parametrize(
    ("device", "build"),
    [
        ("cpu", pretrained_resnet18),
        pytest.param("cuda", pretrained_resnet18, marks=pytest.mark.gpu),
        pytest.param("cuda", calibrated_resnet18, marks=pytest.mark.gpu),
    ],
)
@torch.no_grad()
def test_error_against_float64_is_at_most_twice_eagers(device, build, precision):
    model, x = build().to(device), photographs(128).to(device)
    exact = copy.deepcopy(model).double()(x.double())
    if precision == "bfloat16":
        model, x = model.bfloat16(), x.bfloat16()

    def error():
        with torch.autocast(device, torch.bfloat16, enabled=precision == "autocast"):
            scores = model(x)
        return (scores - exact).norm().item()

    stock = error()
    assert eagerlayout.enable(error)() <= 2 * stock
    assert eagerlayout.stats().folds == 20


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("activation", [nn.ReLU(), nn.ReLU6(inplace=True), nn.Hardtanh(-1, 0.5)], ids=str)
@pytest.mark.parametrize("special", [0.0, *SPECIAL, 3e38], ids=str)
@torch.no_grad()
def test_onednn_takes_an_activation_only_where_it_can_meet_no_nan(activation, special):
    layers = [(conv("cpu"), eval_norm("cpu"), activation) for _ in range(3)]
    net, x = nn.Sequential(*(layer for block in layers for layer in block)), images("cpu", size=16)
    x[0, 3, 5, 5] = special

    def program():
        # Finite values beside an overflow depend on the order of summation.
        y = net(x)
        return y[1] if special == 3e38 else y

    check(program, expect={"folds": 3}, tolerance=CLOSE)
    with torch.profiler.profile() as profile, eagerlayout.enable():
        net(x).tolist()
    separate = sum("clamp" in event.name for event in profile.events())
    assert (separate == 0) == (special == 0)
