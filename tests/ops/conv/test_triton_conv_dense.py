"""Generated dense convolutions: every geometry, and when they take a new size from the library."""

import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import eagerlayout
from eagerlayout.ops.conv import triton_choice
from eagerlayout.runtime import process
from tests.networks import eval_norm
from tests.ops.conv.described import cudnn_convolution
from tests.ops.conv.generated import TRAINING, convolutions_of, whole_numbers
from tests.support import HALF

pytestmark = pytest.mark.usefixtures("without_onednn")


def trained(convolve, x, weight, grad=None):
    leaves = [each.detach().requires_grad_() for each in (x, weight)]
    y = convolve(*leaves)
    grad = whole_numbers(*y.shape, device=x.device, dtype=x.dtype) if grad is None else grad
    return grad, (y, *torch.autograd.grad(y, leaves, grad))


def launched(program):
    names = []

    def listen(event):
        if event.kind == "fusion" and event.detail.startswith("fused_convolution"):
            names.append(event.detail.removeprefix("fused_"))

    process.start().listen(listen)
    try:
        with eagerlayout.enable():
            return program(), names
    finally:
        process.start().stop_listening(listen)


def kernels_of_exact_training(convolve, x, weight):
    """Each result must be the true sum, rounded once, which eager's half-precision kernels need not give."""
    (grad, got), names = launched(lambda: trained(convolve, x, weight))
    _, want = trained(convolve, x.double(), weight.double(), grad.double())
    for ours, exact in zip(got, want, strict=True):
        torch.testing.assert_close(ours, exact.to(ours.dtype), rtol=0, atol=0)
    return names


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("inputs", "outputs", "kernel", "stride"),
    [(24, 24, 3, 1), (24, 24, 3, 2), (3, 5, 1, 1), (72, 136, 2, 1), (1, 2, 3, 1), (2, 1, 1, 2)],
)
def test_groups_of_any_width_train_exactly(device, inputs, outputs, kernel, stride, transposed):
    groups = 3
    x = whole_numbers(2, groups * inputs, 9, 7, device=device)
    first, second = (inputs, outputs) if transposed else (outputs, inputs)
    weight = whole_numbers(groups * first, second, kernel, kernel, device=device)
    convolve = partial(
        F.conv_transpose2d if transposed else F.conv2d, stride=stride, padding=kernel // 2, groups=groups
    )
    assert sorted(kernels_of_exact_training(convolve, x, weight)) == TRAINING


SEQUENCE_LAYERS = {
    "dense": (8, 24, 3, 2, 1, 1),
    "pointwise": (24, 8, 1, 1, 0, 1),
    "grouped with many taps": (24, 24, 16, 1, 8, 2),
    "depthwise": (16, 16, 4, 1, 3, 16),
    "depthwise strided": (8, 8, 9, 3, 4, 8),
}


@pytest.mark.parametrize(("batch", "length"), [(1, 37), (11, 13), (3, 2)])
@pytest.mark.parametrize("name", SEQUENCE_LAYERS)
def test_sequences_train_exactly(device, name, batch, length):
    inputs, outputs, taps, stride, padding, groups = SEQUENCE_LAYERS[name]
    x = whole_numbers(batch, length, inputs, device=device).transpose(1, 2)
    weight = whole_numbers(outputs, inputs // groups, taps, device=device)
    convolve = partial(F.conv1d, stride=stride, padding=padding, groups=groups)
    assert sorted(kernels_of_exact_training(convolve, x, weight)) == TRAINING


def test_a_transposed_sequence_layer_trains_exactly(device):
    x, weight = whole_numbers(3, 16, 11, device=device), whole_numbers(16, 8, 8, device=device)
    convolve = partial(F.conv_transpose1d, stride=4, padding=2, output_padding=1)
    assert sorted(kernels_of_exact_training(convolve, x, weight)) == TRAINING


@pytest.mark.parametrize("name", SEQUENCE_LAYERS)
def test_a_sequence_layer_takes_an_epilogue(device, name):
    inputs, outputs, taps, stride, padding, groups = SEQUENCE_LAYERS[name]
    x, bias = whole_numbers(5, inputs, 21, device=device), whole_numbers(outputs, device=device)
    weight = whole_numbers(outputs, inputs // groups, taps, device=device)

    def program():
        first, second = (F.conv1d(each, weight, bias, stride, padding, 1, groups) for each in (x, -x))
        return (first * bias[:, None] + second).relu()

    assert "convolution_mul_add_relu" in convolutions_of(program)


def test_an_infinity_stays_in_its_group(device):
    def program():
        x, weight = whole_numbers(1, 24, 5, 5, device=device), whole_numbers(24, 12, 1, 1, device=device)
        x[0, 12, 2, 2] = torch.inf
        return F.conv2d(x, weight, whole_numbers(24, device=device), groups=2).relu()[:, :12].clone()

    assert convolutions_of(program)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_random_layers_train_exactly(device, seed, transposed):
    choose = random.Random(seed).choice
    for _ in range(4 if device == "cpu" else 2):
        inputs, outputs = choose([5, 8, 24, 72]), choose([3, 8, 20, 72])
        kernel, stride = [choose([1, 2, 3]), choose([1, 3, 4])], [choose([1, 1, 2, 3]) for _ in range(2)]
        padding = [choose([0, 1, 2]) for _ in range(2)]
        if transposed:
            sizes = [choose([1, 2, 7]) + 2 * each for each in padding]
            extra = [choose(range(each)) for each in stride]
            convolve = partial(F.conv_transpose2d, stride=stride, padding=padding, output_padding=extra)
        else:
            sizes = [max(choose([2, 7, 12]), k - 2 * each) for k, each in zip(kernel, padding, strict=True)]
            convolve = partial(F.conv2d, stride=stride, padding=padding)
        numbers = partial(whole_numbers, device=device, dtype=choose([torch.bfloat16, torch.float16]))
        x = numbers(choose([1, 2, 5]), inputs, *sizes)
        weight = numbers(*((inputs, outputs) if transposed else (outputs, inputs)), *kernel)
        names = kernels_of_exact_training(convolve, x, weight)
        assert sorted(names) == TRAINING, (x.shape, weight.shape, convolve)


@pytest.mark.parametrize(
    ("image", "weight"),
    [
        pytest.param((3, 8, 23, 21), (16, 8, 3, 3), id="several chunks"),
        pytest.param((1, 256, 5, 4), (128, 256, 2, 2), id="large squares"),
        pytest.param((1, 1024, 3, 2), (640, 1024, 2, 1), id="too many weights to split"),
    ],
)
def test_each_form_of_the_weights_gradient(device, image, weight):
    x, weight = whole_numbers(*image, device=device), whole_numbers(*weight, device=device)
    assert kernels_of_exact_training(partial(F.conv2d, padding=1), x, weight) == TRAINING


@pytest.mark.gpu
@pytest.mark.parametrize(("channels", "stride"), [(64, 1), (128, 2), (256, 1), (512, 2)])
def test_a_large_layer_is_exact_each_time(forced, channels, stride):
    x = whole_numbers(16, channels, 29, 31, device="cuda")
    weight = whole_numbers(channels, channels, 3, 3, device="cuda")
    for _ in range(5):
        assert kernels_of_exact_training(partial(F.conv2d, stride=stride, padding=1), x, weight) == TRAINING


@pytest.mark.parametrize("outputs", [24, 64, 136])
@pytest.mark.parametrize(
    "convolve", [F.conv2d, partial(F.conv_transpose2d, stride=2)], ids=["plain", "transposed"]
)
@pytest.mark.parametrize("taps", [1, 3])
@torch.no_grad()
def test_an_epilogue_reads_a_vector_for_each_channel(device, outputs, convolve, taps):
    x = whole_numbers(2, 72, 5, 7, device=device)
    weight = whole_numbers(outputs, 72, taps, taps, device=device)
    weight = weight if convolve is F.conv2d else weight.transpose(0, 1).contiguous()
    scale, shift = (whole_numbers(outputs, 1, 1, device=device) for _ in range(2))
    (name,) = convolutions_of(lambda: (convolve(x, weight).clamp(-64, 64) * scale + shift).relu())
    assert name.endswith("clamp_mul_add_relu")


def test_a_transposed_layer_folds_and_takes_the_ops_after_it(device):
    layer = nn.Sequential(nn.ConvTranspose2d(16, 8, 4, 2, 1, device=device), eval_norm(device, channels=8))
    x = whole_numbers(2, 16, 5, 6, device=device)

    @torch.no_grad()
    @torch.autocast(device, torch.bfloat16)
    def program():
        return layer(x).relu_()

    assert convolutions_of(program, tolerance=HALF, folds=1) == [
        "convolution_input_gradient_sub_addcmul_cast_relu"
    ]


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_poisoned_value_reaches_just_the_gradients_that_read_it(device, poison):
    x, weight = (
        torch.ones(shape, device=device, dtype=torch.float16) for shape in ((2, 8, 7, 7), (8, 8, 3, 3))
    )
    grad = torch.ones_like(x[:, :, :3, :3])
    x[1, 2, 6, 6] = grad[0, 3, 0, 0] = poison
    convolve = partial(F.conv2d, stride=2)
    (_, got), names = launched(lambda: trained(convolve, x, weight, grad))
    _, want = trained(convolve, *(each.cpu().double() for each in (x, weight, grad)))
    assert names == TRAINING
    for ours, exact in zip(got, want, strict=True):
        torch.testing.assert_close(ours.cpu(), exact.half(), rtol=0, atol=0, equal_nan=True)


def test_the_library_keeps_a_large_layer_whose_taps_mostly_miss(device):
    weight = whole_numbers(8, 8, 8, 8, device=device)
    for batch, expected in ((2, ["convolution_input_gradient"]), (4200, [])):
        x = whole_numbers(batch, 8, 1, 1, device=device)
        assert launched(partial(F.conv_transpose2d, x, weight))[1] == expected


@pytest.mark.parametrize(
    ("image", "outputs", "taps", "stride", "expected"),
    [
        pytest.param((64, 128, 14, 14), 32, 9, 1, "always", id="short"),
        pytest.param((128, 58, 28, 28), 58, 1, 1, "always", id="unaligned"),
        pytest.param((512, 64, 56, 56), 256, 1, 1, "not the weight's gradient", id="limited by memory"),
        pytest.param((2, 256, 240, 240), 256, 9, 1, "at new sizes", id="long"),
        pytest.param((512, 1024, 14, 14), 1024, 1, 1, "never", id="long matmul"),
        pytest.param((64, 3, 224, 224), 32, 9, 4, "never", id="stem"),
        pytest.param((1, 3, 224, 224), 768, 256, 256, "never", id="patches"),
        pytest.param((1, 8, 64, 64), 8, 961, 1, "never", id="many taps"),
        pytest.param((1, 2048, 4, 4), 64, 9, 1, "never", id="deep"),
    ],
)
def test_which_layers_are_generated_by_default(monkeypatch, image, outputs, taps, stride, expected):
    monkeypatch.setattr(triton_choice, "suits_triton", lambda _: True)
    layer = {"in_channels": image[1], "out_channels": outputs, "taps": taps, "stride": stride}
    conv = cudnn_convolution(**layer, elements=math.prod(image), input_hidden=1)
    use = triton_choice.choose(conv, as_matmul=taps == stride == 1, forced=False)
    names = {
        triton_choice.Use(): "always",
        triton_choice.Use(False): "not the weight's gradient",
        None: "never",
    }
    assert names.get(use, "at new sizes") == expected


@pytest.mark.parametrize(("channels", "expected"), [(64, True), (256, True), (512, False)])
def test_a_long_layer_takes_in_its_norm_unless_it_is_deep(monkeypatch, channels, expected):
    monkeypatch.setattr(triton_choice, "suits_triton", lambda _: True)
    conv = cudnn_convolution(in_channels=channels, out_channels=channels, taps=9, elements=1 << 24, trains=0)
    use = triton_choice.choose(conv, as_matmul=False, forced=False)
    assert bool(use and use.for_norm) == expected


@pytest.fixture
def use(monkeypatch):
    """Sets how convolutions are generated. Strategies are remembered, so each test needs its own channels."""
    return lambda **fields: monkeypatch.setattr(
        triton_choice, "choose", lambda *_: triton_choice.Use(**fields)
    )


def test_the_backend_may_keep_the_weights_gradient(device, use):
    use(weight_gradient=False)
    x, weight = whole_numbers(1, 88, 5, 5, device=device), whole_numbers(8, 88, 1, 1, device=device)
    assert convolutions_of(lambda: trained(F.conv2d, x, weight)) == TRAINING[:2]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_ours_serve_each_new_size_for_a_while_once_sizes_change(device, use, layout, monkeypatch):
    use(launches_per_size=6)
    # On the CPU a channels-last program is taken only from oneDNN, which every CPU uses for a float32 batch.
    onednn = device == "cpu" and layout == torch.channels_last
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", onednn)
    numbers = partial(whole_numbers, device=device, dtype=torch.float32 if onednn else torch.bfloat16)
    weight = numbers(8, 104, 1, 2).contiguous(memory_format=layout)

    def launches(width):
        # All the widths share a strategy, since their element counts lie between the same powers of four.
        x = numbers(3, 104, 1, width).contiguous(memory_format=layout)
        return len(launched(lambda: trained(F.conv2d, x, weight))[1])

    assert [launches(width) for width in (4, 5, 4, 5)] == [0, 0, 0, 0]
    assert [launches(width) for width in (6, 7, 6, 4, 6, 7, 7, 8)] == [3, 3, 3, 0, 0, 3, 0, 3]
