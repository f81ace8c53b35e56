"""Folded weights and backend epilogues keep special values, and lose no more precision than eager does."""

import copy
import functools
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import eagerlayout
from tests.networks import conv, eval_norm, images, photographs, pretrained_resnet18
from tests.support import CLOSE, EXACT, HALF, assert_same, check, state_of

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
    # The library's float16 kernel for a bare convolution of few channels has that fault in both layouts.
    if (device, dtype, kind, channels, deterministic) == ("cuda", torch.float16, "norm", 16, True):
        want = stock.cpu().double()
    for _ in range(2):
        eagerlayout.reset_stats()
        with eagerlayout.enable():
            got = program(block, x, residual)
        assert (got.dtype, got.stride()) == (stock.dtype, stock.stride())
        assert_same(got.cpu().double(), want, **(CLOSE if dtype == torch.float32 else {**HALF, "atol": 0.1}))
        # In half precision only a generated kernel takes in a norm.
        folds = kind == "norm" and (dtype == torch.float32 or not deterministic)
        assert (eagerlayout.stats().hidden_convs, eagerlayout.stats().folds) == (1, int(folds))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@torch.no_grad()
def test_nan_and_infinity_in_the_bias_survive_the_relu(device, dtype):
    layer, x = conv(device, dtype=dtype), images(device, dtype=dtype)
    layer.bias[:3] = torch.tensor(SPECIAL)
    check(lambda: layer(x).relu(), expect="hidden_convs", tolerance=CLOSE if dtype == torch.float32 else HALF)


@pytest.mark.parametrize("activation", [nn.SiLU(), nn.GELU(), nn.GELU("tanh")], ids=str)
@pytest.mark.parametrize("kind", ["bias", "norm"])
@pytest.mark.parametrize("is_finite", [False, True], ids=["special", "finite"])
@torch.no_grad()
def test_onednn_takes_in_a_smooth_activation_where_it_gives_eagers_value(activation, kind, is_finite):
    block = positive_block("cpu", torch.float32, kind, 16).append(activation)
    x = torch.randn(2, 16, 32, 32) * 4
    if not is_finite:
        with_special_values(x)
        x[1, 0, 5, 5], x[1, 0, 20, 20] = 1e30, -1e30
    x = x.contiguous(memory_format=torch.channels_last)

    def program():
        y = block(x)
        assert (state_of(y) == "pending") == eagerlayout.is_enabled()
        return y

    is_taken_in = getattr(activation, "approximate", None) != "none" or (is_finite and kind == "norm")
    check(program, expect={"folds": int(kind == "norm")}, tolerance=CLOSE)
    assert eagerlayout.stats().launches + eagerlayout.stats().replays == (0 if is_taken_in else 1)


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
    for _ in range(3):
        eagerlayout.reset_stats()
        assert eagerlayout.enable(error)() <= 2 * stock
        eagerlayout.wait_for_kernels()
    # In half precision only generated kernels take in a norm, and the libraries keep the deepest layers.
    assert eagerlayout.stats().folds >= (20 if precision == "float32" else 16 if device == "cuda" else 0)
    # Not every CPU has kernels for half precision, and cuDNN's for float32 without TF32 are contiguous.
    always_hidden = (device == "cpu") == (precision == "float32")
    assert eagerlayout.stats().hidden_convs in ((20,) if always_hidden else (0, 20))


def pixels_and_statistics(device, dtype, spread):
    """A layer on pixels of 0 to 255, and a norm that has learnt the mean of its outputs."""
    x = (128 + spread * torch.randn(2, 16, 24, 24)).round().to(device, dtype)
    weight = (torch.randn(32, 16, 3, 3) / 12).to(device, dtype)
    outputs = F.conv2d(x.double(), weight.double())
    return x, weight, outputs.mean((0, 2, 3)).float(), outputs.var((0, 2, 3)).float()


@pytest.mark.parametrize("spread", [4, 40])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("autocast", [False, True], ids=["stored so", "autocast"])
@torch.no_grad()
def test_pooled_features_of_inputs_with_a_large_mean_keep_eagers_accuracy(device, dtype, spread, autocast):
    x, weight, mean, variance = pixels_and_statistics(device, dtype, spread)
    if autocast:
        # These lose nothing in eager's cast, as the weights of a half-precision checkpoint do not.
        x, weight = x.float(), weight.float()

    def features(x, weight, mean, variance):
        with torch.autocast(device, dtype, enabled=autocast and dtype != torch.float32):
            return F.batch_norm(F.conv2d(x, weight), mean, variance).relu().mean((2, 3)).double()

    exact = features(*(each.double() for each in (x, weight, mean, variance)))
    bound = 4 * (features(x, weight, mean, variance) - exact).norm() + torch.finfo(dtype).eps * exact.norm()
    for _ in range(2):
        assert (eagerlayout.enable(features)(x, weight, mean, variance) - exact).norm() <= bound
    assert eagerlayout.stats().folds == 2


MEANS = {
    "divided": lambda total, area: total / area,
    "times the reciprocal": lambda total, area: total * (1 / area),
    "divided by a tensor": lambda total, area: total / total.new_full((total.size(1), 1, 1), area),
    "shifted": lambda total, area: (total + 0.1) / (area + 0.1),
}


@pytest.mark.parametrize("mean", MEANS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("groups", [1, 8], ids=["dense", "depthwise"])
@torch.no_grad()
def test_convolution_that_eager_computes_exactly_stays_exact(device, mean, dtype, groups):
    mask = (torch.rand(2, 8, 12, 12, device=device) > 0.002).to(dtype)
    box = torch.ones(
        8, 8 // groups, 7 if groups > 1 else 5, 7 if groups > 1 else 3, device=device, dtype=dtype
    )
    check(
        lambda: MEANS[mean](F.conv2d(mask, box, groups=groups), box[0].numel()),
        expect="hidden_convs",
        tolerance=EXACT,
    )


@torch.no_grad()
def test_erosion_by_a_box_filter_is_exact_with_default_settings():
    mask, box = (torch.rand(4, 1, 128, 128) > 0.01).float(), torch.ones(1, 1, 7, 7)
    assert (F.conv2d(mask, box) / 49 >= 1).any()
    check(lambda: F.conv2d(mask, box) / 49 >= 1, expect={"hidden_convs": 1, "folds": 0}, repeats=3)


@torch.no_grad()
def test_product_with_zero_keeps_its_sign(device):
    layer, x = conv(device), images(device)
    layer.bias.copy_(torch.randn_like(layer.bias).sign() * 9)
    check(lambda: (layer(x) * 0).signbit(), expect="hidden_convs")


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
    separate = sum(
        bool(re.search("clamp|(fused_|eagerlayout::)(relu|hardtanh)", event.name))
        for event in profile.events()
    )
    assert (separate == 0) == (special == 0)
