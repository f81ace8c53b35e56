"""Convolutions that run as kernels of our own, with the pointwise ops after them."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import eagerlayout
from eagerlayout.codegen.triton import conv_dense, conv_depthwise
from eagerlayout.runtime import process
from tests.networks import eval_norm
from tests.ops.conv.generated import TRAINING, convolutions_of, kernels_of, whole_numbers
from tests.support import EXACT, HALF, check

LAYERS = {
    "1x1": (16, 24, 1, 1, 0, 1),
    "1x1 of several tiles": (136, 264, 1, 1, 0, 1),
    "1x1 strided": (8, 40, 1, (2, 3), 0, 1),
    "1x1 of odd channels": (7, 5, 1, 1, 0, 1),
    "1x1 squeezing": (144, 6, 1, 1, 0, 1),
    "1x1 exciting": (20, 136, 1, 1, 0, 1),
    "1x1 padded": (8, 8, 1, 1, (1, 2), 1),
    "3x3": (8, 24, 3, 1, 1, 1),
    "3x2 strided": (16, 8, (3, 2), (2, 3), (0, 1), 1),
    "depthwise": (24, 24, 3, 1, 1, 24),
    "depthwise of several tiles": (136, 136, 3, 2, 1, 136),
    "depthwise 5x5": (8, 8, 5, 2, 2, 8),
    "depthwise lopsided": (16, 16, (2, 7), (1, 2), (0, 4), 16),
    "depthwise 1x1": (8, 8, 1, 1, 0, 8),
    "depthwise in pairs": (6, 6, 3, 1, 1, 6),
    "depthwise in fours": (36, 36, 3, 2, 1, 36),
}
EPILOGUES = {
    "relu": lambda y, _: y.relu_(),
    "hardtanh": lambda y, _: F.relu6(y),
    "add_relu": lambda y, other: (other + y).relu(),
    "sub_hardtanh_mul": lambda y, other: F.hardtanh(torch.sub(other, y, alpha=2), -7, 9) * other,
}


@pytest.fixture(autouse=True)
def without_grad(without_onednn):
    with torch.no_grad():
        yield


def make_layer(name, device, dtype=torch.bfloat16, bias=True):
    inputs, outputs, kernel, stride, padding, groups = LAYERS[name]
    layer = nn.Conv2d(inputs, outputs, kernel, stride, padding, 1, groups, bias, device=device, dtype=dtype)
    for parameter in layer.parameters():
        parameter.copy_(whole_numbers(*parameter.shape, device=device))
    return layer, whole_numbers(3, inputs, 9, 11, device=device, dtype=dtype)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_each_layer(device, name, dtype, bias):
    layer, x = make_layer(name, device, dtype, bias)
    assert kernels_of(lambda: layer(x)) == ["convolution"]


@pytest.mark.parametrize("seed", range(4))
def test_random_layers(device, seed):
    choose = random.Random(seed).choice
    for _ in range(12 if device == "cpu" else 4):
        inputs, grouped = choose([8, 10, 24, 40, 72, 200]), choose([False, True])
        kernel = [choose([1, 2, 3, 5]) if grouped else 1 for _ in range(2)]
        stride, padding = [choose([1, 1, 2, 4]), choose([1, 1, 2, 3])], [choose([0, 0, 1, 2]) for _ in kernel]
        sizes = [
            max(choose([1, 2, 7, 13]), taps - 2 * each) for taps, each in zip(kernel, padding, strict=True)
        ]
        x = whole_numbers(choose([1, 2, 5]), inputs, *sizes, device=device)
        channels = (inputs, 1) if grouped else (choose([1, 8, 28, 48, 96, 136]), inputs)
        weight = whole_numbers(*channels, *kernel, device=device)
        layer = partial(F.conv2d, x, weight, None, stride, padding, 1, inputs if grouped else 1)
        assert kernels_of(layer) == ["convolution"], (x.shape, weight.shape, stride, padding)


@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize("name", ["1x1", "1x1 of odd channels", "3x3", "depthwise", "depthwise in pairs"])
def test_the_ops_after_it_join_its_kernel(device, name, epilogue):
    layer, x = make_layer(name, device)
    other = whole_numbers(*layer(x).shape, device=device).contiguous(memory_format=torch.channels_last)
    assert kernels_of(lambda: EPILOGUES[epilogue](layer(x), other)) == [f"convolution_{epilogue}"]


def test_an_inverted_residual_block_is_one_kernel_for_each_folded_convolution(device):
    def unit(inputs, outputs, kernel, groups):
        conv = nn.Conv2d(inputs, outputs, kernel, padding="same", groups=groups, bias=False, device=device)
        return conv, eval_norm(device, channels=outputs)

    block = nn.Sequential(
        *unit(8, 48, 1, 1), nn.SiLU(True), *unit(48, 48, 3, 48), nn.SiLU(True), *unit(48, 8, 1, 1)
    )
    first, x = nn.Conv2d(8, 8, 1, device=device), whole_numbers(2, 8, 7, 7, device=device)

    @torch.autocast(device, torch.bfloat16)
    def program():
        y = first(x)
        return y + block(y)

    normalised = "convolution_sub_addcmul_cast"
    kernels = ["convolution", f"{normalised}_silu", f"{normalised}_silu", f"{normalised}_add"]
    assert convolutions_of(program, tolerance=HALF, folds=3) == kernels
    block[3].weight.data.neg_()
    assert convolutions_of(program, tolerance=HALF, repeats=1, folds=3) == kernels


def test_a_sum_of_two_convolutions_is_two_kernels(device):
    (first, x), (second, _) = make_layer("1x1", device), make_layer("1x1", device)
    assert kernels_of(lambda: (first(x) + second(x)).relu()) == ["convolution", "convolution_add_relu"]


def test_a_value_that_the_program_keeps_ends_the_epilogue(device):
    layer, x = make_layer("1x1", device)

    def program():
        kept = layer(x).abs()
        return kept, kept.neg()

    assert kernels_of(program) == ["convolution_abs", "neg"]


def test_an_operand_that_would_need_a_pass_of_its_own_ends_the_epilogue(device):
    layer, x = make_layer("1x1", device)
    gate, other = whole_numbers(3, 24, 1, 1, device=device), whole_numbers(3, 24, 9, 11, device=device)
    for operand in (gate, gate.expand_as(other), other):
        assert kernels_of(lambda operand=operand: layer(x).relu() * operand) == ["convolution_relu", "mul"]
    assert kernels_of(lambda: layer(x).relu() * other.abs()) == ["convolution_relu", "abs_mul"]


@pytest.mark.parametrize("name", ["1x1", "3x3", "depthwise"])
def test_a_nan_reaches_just_the_results_that_read_it(device, name):
    layer, x = make_layer(name, device)
    x[1, 0, 0, 0] = float("nan")
    assert kernels_of(lambda: layer(x).relu()) == ["convolution_relu"]


def gradients(layer, x, wanted=("input", "weight")):
    leaves = {"input": x.detach().requires_grad_("input" in wanted), **dict(layer.named_parameters())}
    with torch.enable_grad():
        y = layer(leaves["input"])
        return y, torch.autograd.grad(
            y, [leaves[name] for name in wanted], whole_numbers(*y.shape, device=x.device, dtype=x.dtype)
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", [name for name in LAYERS if name.startswith("depthwise")])
def test_a_depthwise_layer_trains_in_three_kernels(device, name, dtype):
    layer, x = make_layer(name, device, dtype)
    assert convolutions_of(partial(gradients, layer, x, ("input", "weight", "bias"))) == TRAINING


@pytest.mark.parametrize("name", [name for name in LAYERS if not name.startswith("depthwise")])
def test_a_dense_layer_trains_in_three_kernels(device, name):
    layer, x = make_layer(name, device, torch.float16)
    assert convolutions_of(partial(gradients, layer, x, ("input", "weight", "bias"))) == TRAINING


@pytest.mark.parametrize("seed", range(4))
def test_the_gradients_of_random_depthwise_layers(device, seed):
    choose = random.Random(seed).choice
    for _ in range(5 if device == "cpu" else 3):
        channels, kernel = choose([8, 24, 72]), [choose([1, 2, 3, 5]), choose([2, 3, 5])]
        stride, padding = [choose([1, 1, 2, 4]), choose([1, 1, 2, 3])], [choose([0, 0, 1, 3]) for _ in kernel]
        sizes = [max(choose([2, 7, 12]), taps - 2 * each) for taps, each in zip(kernel, padding, strict=True)]
        layer = nn.Conv2d(channels, channels, kernel, stride, padding, 1, channels, False, device=device)
        layer.weight.data = whole_numbers(*layer.weight.shape, device=device)
        x = whole_numbers(choose([1, 2, 5]), channels, *sizes, device=device)
        assert convolutions_of(partial(gradients, layer, x)) == TRAINING, (x.shape, layer)


@pytest.mark.parametrize("name", ["3x3", "depthwise"])
def test_only_the_gradients_that_are_wanted_get_a_kernel(device, name):
    layer, x = make_layer(name, device, torch.float16)
    assert convolutions_of(partial(gradients, layer, x, ["weight"])) == [TRAINING[0], TRAINING[2]]
    assert convolutions_of(partial(gradients, layer, x, ["input"])) == TRAINING[:2]
    assert convolutions_of(partial(gradients, layer, x, ["bias"])) == TRAINING[:1]


def test_an_infinite_pixel_reaches_just_the_gradients_that_read_it(device):
    layer, x = make_layer("depthwise", device)
    layer.weight.fill_(1)
    x[1, 0, -1, 4] = float("inf")
    with torch.enable_grad(), eagerlayout.enable():
        (got,) = torch.autograd.grad(layer(x).sum(), layer.weight)
    assert eagerlayout.stats().replays == 0 < eagerlayout.stats().launches
    # No window has the last row under its first row of taps.
    assert got[0, 0, 1:].isposinf().all()
    assert got.isfinite().sum() == got.numel() - 6


@pytest.mark.parametrize(("kernel", "stride"), [(3, 3), (9, 1)])
def test_the_backend_takes_a_depthwise_layer_that_does_not_suit_strips(device, kernel, stride):
    layer, x = make_layer("depthwise", device)
    layer.weight.data, layer.stride = whole_numbers(24, 1, kernel, kernel, device=device), (stride, stride)
    assert convolutions_of(partial(gradients, layer, x)) == []


@pytest.mark.gpu
def test_by_default_eagers_kernels_run_until_ours_are_compiled():
    # No other test has this shape, so its kernels cannot be there yet.
    layer = nn.Conv2d(40, 40, (4, 3), groups=40, bias=False, device="cuda", dtype=torch.bfloat16)
    layer.weight.copy_(whole_numbers(*layer.weight.shape, device="cuda"))
    program = partial(gradients, layer, whole_numbers(2, 40, 9, 11, device="cuda"))
    with torch.profiler.profile() as profile:
        check(program, expect={"hidden_convs": 2}, tolerance=EXACT, repeats=1, launch_thread=False)
    assert "aten::cudnn_convolution" not in {event.name for event in profile.events()}
    eagerlayout.wait_for_kernels()
    assert convolutions_of(program) == TRAINING


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("channels", "batch", "generated"), [(64, 64, True), (1024, 1, True), (1024, 64, False)]
)
def test_by_default_the_library_keeps_a_long_product(channels, batch, generated):
    x = whole_numbers(batch, channels, 16, 16, device="cuda")
    weight = whole_numbers(channels, channels, 1, 1, device="cuda").sign()
    with eagerlayout.enable():
        F.conv2d(x, weight).abs().data_ptr()
    eagerlayout.wait_for_kernels()
    names = kernels_of(lambda: F.conv2d(x, weight).abs(), HALF, replays=lambda _: True)
    assert ("convolution_abs" in names) == generated


def test_the_backend_takes_an_unaligned_image_in_training(device, monkeypatch):
    # The CPU's other kernels run a channels-last program as stock eager.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)
    layer, x = make_layer("depthwise", device, torch.float32)
    pixels = whole_numbers(x.numel() + 1, device=device, dtype=x.dtype)[1:]
    shifted = pixels.view(3, 9, 11, 24).permute(0, 3, 1, 2)
    assert convolutions_of(partial(gradients, layer, shifted), hidden_convs=0) == [TRAINING[1]]


@pytest.mark.gpu
def test_a_weight_gradient_of_many_chunks_is_right_and_repeats_exactly(forced):
    layer, _ = make_layer("depthwise", "cuda", bias=False)
    x = torch.randn(32, 24, 75, 75, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    grad = torch.randn_like(x)
    want = torch.nn.grad.conv2d_weight(x.double(), layer.weight.shape, grad.double(), padding=1, groups=24)
    with torch.enable_grad(), eagerlayout.enable():
        got = [torch.autograd.grad(layer(x), layer.weight, grad)[0] for _ in range(20)]
    assert f"fused_{TRAINING[2]}" in process.start().kernels.sources
    assert all(torch.equal(each, got[0]) for each in got)
    torch.testing.assert_close(got[0].double(), want, rtol=2**-8, atol=0.01)


def test_a_new_image_size_needs_no_new_source(device):
    layer, x = make_layer("depthwise 5x5", device)
    assert kernels_of(lambda: layer(x).ceil()) == ["convolution_ceil"]
    for shape in ((1, 8, 16, 8), (5, 8, 2, 3)):
        y = whole_numbers(*shape, device=device)
        assert kernels_of(lambda y=y: layer(y).ceil()) == ["convolution_ceil"]
    assert len(process.start().kernels.sources["fused_convolution_ceil"]) == 1


def test_the_backend_takes_an_unaligned_bias(device):
    layer, x = make_layer("1x1", device)
    bias = whole_numbers(25, device=device)[1:]
    assert kernels_of(lambda: F.conv2d(x, layer.weight, bias).floor()) == ["add_floor"]
    assert "fused_convolution_floor" not in process.start().kernels.sources


def test_the_backend_takes_a_deterministic_convolution(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    layer, x = make_layer("1x1", device)
    assert kernels_of(lambda: layer(x).abs()) == ["add_abs"]


@pytest.fixture
def without_kernels(monkeypatch):
    """A kernel that is still compiling takes the same path as one that failed.

    Kernels and failures are both remembered, so only tests with this fixture may have a layer of 56 channels.
    """

    def refuse(*_):
        raise RuntimeError("no kernel")

    monkeypatch.setattr(conv_dense, "generate", refuse)
    monkeypatch.setattr(conv_depthwise, "generate", refuse)
    monkeypatch.setattr(process.start().kernels, "_warned", True)


@pytest.mark.parametrize("groups", [1, 4, 56])
def test_the_backend_stands_in_for_a_sequence_layers_kernel(device, groups, without_kernels):
    module = nn.Conv1d(56, 56, 5, padding=2, groups=groups, bias=False)
    module.weight.data = whole_numbers(*module.weight.shape, device=device)
    x = whole_numbers(1, 56, 11, device=device)
    assert convolutions_of(lambda: module(x).trunc()) == []
    assert convolutions_of(partial(gradients, module, x)) == []


@pytest.mark.parametrize(("kernel", "stride", "groups"), [(1, 1, 1), (1, 2, 1), (2, 2, 1), (3, 1, 56)])
def test_the_backend_stands_in_for_a_kernel_that_is_not_there(
    device, kernel, stride, groups, without_kernels
):
    x, bias = whole_numbers(3, 56, 9, 11, device=device), whole_numbers(56, device=device)
    weight = whole_numbers(56, 56 // groups, kernel, kernel, device=device)
    layer = partial(F.conv2d, x, weight, bias, stride, groups=groups)
    other = whole_numbers(*layer().shape, device=device).contiguous(memory_format=torch.channels_last)
    assert kernels_of(lambda: (layer() * other).trunc()) == ["add_mul_trunc"]
    module = nn.Conv2d(56, 56, kernel, stride, groups=groups, bias=False)
    module.weight.data = weight
    # On the CPU eager rounds the weight's gradient after each image, and a matmul only once.
    images = x[:1] if kernel == stride == 1 else x
    assert convolutions_of(partial(gradients, module, images)) == []
