"""Which ops after a convolution go into its weights, and which do not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.networks import CHANNELS, conv, conv_and_norm, eval_norm, images
from tests.ops.conv.generated import whole_numbers
from tests.support import CLOSE, EXACT, HALF, assert_same, check


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def constant(device, *shape, **options):
    return torch.rand(shape, device=device, **options) + 0.5


FOLDED = {
    "y + c": lambda y, c: y + c,
    "y - c": lambda y, c: y - c,
    "y * c": lambda y, c: y * c,
    "y / c": lambda y, c: y / c,
    "c + y": lambda y, c: c + y,
    "c - y": lambda y, c: c - y,
    "c * y": lambda y, c: c * y,
    "y + alpha c": lambda y, c: torch.add(y, c, alpha=0.25),
    "y - alpha c": lambda y, c: torch.sub(y, c, alpha=-3),
    "c + alpha y": lambda y, c: torch.add(c, y, alpha=-3),
    "c - alpha y": lambda y, c: torch.sub(c, y, alpha=0.5),
    "in place": lambda y, c: y.mul_(c).add_(c).div_(c).sub_(c),
    "chain": lambda y, c: (c - (y + c) * c) / c,
}


@pytest.mark.parametrize("bias", [True, False], ids=["bias", "no bias"])
@pytest.mark.parametrize("epilogue", FOLDED)
def test_arithmetic_with_a_constant_folds(device, epilogue, bias):
    layer, x, per_channel = conv(device, bias=bias), images(device), constant(device, CHANNELS, 1, 1)
    for c in (per_channel, 1.75):
        check(lambda c=c: FOLDED[epilogue](layer(x), c), expect={"folds": 1}, tolerance=CLOSE)


@pytest.mark.parametrize("shape", [(), (1, 1), (CHANNELS, 1, 1)], ids=str)
@pytest.mark.parametrize("epilogue", FOLDED)
def test_generated_kernel_takes_in_arithmetic_with_a_constant(device, epilogue, shape):
    weight, x = (
        whole_numbers(CHANNELS, CHANNELS, 1, 1, device=device),
        whole_numbers(2, CHANNELS, 5, 5, device=device),
    )
    c = constant(device, *shape, dtype=torch.bfloat16)
    check(
        lambda: FOLDED[epilogue](F.conv2d(x, weight), c),
        expect={"folds": 1, "launches": lambda n: n <= 2},
        tolerance=HALF,
    )


@pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1, 1), (CHANNELS, 1, 1), (1, CHANNELS, 1, 1)], ids=str)
def test_constant_may_vary_along_the_output_channel(device, shape):
    layer, x, c = conv(device), images(device), constant(device, *shape)
    check(
        lambda: layer(x) * c + c,
        expect={"folds": 1},
        tolerance=CLOSE,
    )


@pytest.mark.parametrize(
    "shape",
    [(CHANNELS,), (CHANNELS, 1), (CHANNELS, 1, 1, 1), (CHANNELS, CHANNELS, 1), (1, 1, 1, 1, 1)],
    ids=str,
)
def test_constant_along_another_axis_or_of_higher_rank_does_not_fold(device, shape):
    # With every axis as long as the channels', only position tells them apart.
    layer, x, c = conv(device), images(device, batch=CHANNELS, size=CHANNELS), constant(device, *shape)
    check(lambda: layer(x) * c, expect={"folds": 0, "hidden_convs": 1}, tolerance=CLOSE)


def test_constant_that_broadcasts_the_channel_does_not_fold(device):
    layer, x, c = nn.Conv2d(CHANNELS, 1, 3, device=device), images(device), constant(device, CHANNELS, 1, 1)
    check(lambda: layer(x) * c, expect={"folds": 0, "launches": bool}, tolerance=CLOSE)


NOT_FOLDED = {
    "c / y": lambda y, c: c / y,
    "scalar / y": lambda y, c: 2 / y,
    "floor division": lambda y, c: torch.div(y, c * -32, rounding_mode="floor"),
    "y * y": lambda y, c: y * y,
    "after an activation": lambda y, c: y.tanh() * c,
    "promotion": lambda y, c: y * c.double(),
    "complex": lambda y, c: y * 1j,
}


@pytest.mark.parametrize("epilogue", NOT_FOLDED)
def test_other_arithmetic_does_not_fold(device, epilogue):
    layer, x, c = conv(device), images(device), constant(device, CHANNELS, 1, 1)
    layer.bias.add_(6)
    check(lambda: NOT_FOLDED[epilogue](layer(x), c), expect={"folds": 0, "hidden_convs": 1}, tolerance=CLOSE)


def test_integer_convolution_does_not_fold(forced):
    x, weight = torch.randint(-3, 4, (2, CHANNELS, 8, 8)), torch.randint(-3, 4, (4, CHANNELS, 3, 3))
    check(lambda: F.conv2d(x, weight) * 3 + 1, expect={"folds": 0, "replays": bool})


KINDS = {
    "1d": (nn.Conv1d, nn.BatchNorm1d, (12,)),
    "2d": (nn.Conv2d, nn.BatchNorm2d, (8, 8)),
    "3d": (nn.Conv3d, nn.BatchNorm3d, (4, 4, 4)),
    "transposed 1d": (nn.ConvTranspose1d, nn.BatchNorm1d, (6,)),
    "transposed 2d": (nn.ConvTranspose2d, nn.BatchNorm2d, (4, 4)),
    "transposed 3d": (nn.ConvTranspose3d, nn.BatchNorm3d, (2, 2, 2)),
}


@pytest.mark.parametrize(("width", "groups"), [(CHANNELS, 1), (32, 4), (CHANNELS, CHANNELS)])
@pytest.mark.parametrize("kind", KINDS)
def test_batch_norm_folds_into_every_kind_of_convolution(device, kind, width, groups):
    conv_kind, norm_kind, extent = KINDS[kind]
    layer = conv_kind(CHANNELS, width, 3, stride=2, padding=1, groups=groups, device=device)
    norm, x = (
        eval_norm(device, channels=width, kind=norm_kind),
        torch.randn(2, CHANNELS, *extent, device=device),
    )
    check(lambda: norm(layer(x)), expect={"folds": 1}, tolerance=CLOSE)


def test_batch_norm_folds_with_no_affine_parameters(device):
    layer, norm, x = conv(device), eval_norm(device), images(device)
    check(
        lambda: F.batch_norm(layer(x), norm.running_mean, norm.running_var), expect="folds", tolerance=CLOSE
    )


def test_batch_norm_that_uses_the_batchs_statistics_does_not_fold(device):
    def program():
        net = conv_and_norm(device).train()
        return net(images(device)), net.state_dict()

    check(program, expect={"folds": 0, "hidden_convs": 1}, tolerance=CLOSE)


def test_norms_and_constants_fold_as_one_chain(device):
    net, second, x = conv_and_norm(device), eval_norm(device), images(device)
    check(
        lambda: second(1 - net(x) * 2) / 3, expect={"folds": 1, "launches": lambda n: n <= 4}, tolerance=CLOSE
    )


def test_frozen_batch_norm_folds_though_it_derives_its_constants_on_each_call(device):
    kind = pytest.importorskip("torchvision").ops.FrozenBatchNorm2d
    layer, norm, x = conv(device, bias=False), kind(CHANNELS).to(device), images(device)
    norm.load_state_dict(eval_norm(device).state_dict())
    check(lambda: norm(layer(x)), expect={"folds": 1}, tolerance=CLOSE, repeats=12)


def test_folds_in_inference_mode(device):
    net, x = conv_and_norm(device), images(device)
    check(torch.inference_mode()(lambda: net(x)), expect={"folds": 1}, tolerance=CLOSE)


def test_folds_a_model_built_inside_the_block(device):
    check(lambda: conv_and_norm(device)(images(device)), expect={"folds": 1}, tolerance=CLOSE)


def test_folds_a_channels_last_model(device):
    net = conv_and_norm(device).to(memory_format=torch.channels_last)
    x = images(device).contiguous(memory_format=torch.channels_last)
    check(lambda: net(x), expect={"folds": 1, "hidden_convs": 0}, tolerance=CLOSE)


def test_frozen_backbone_folds_while_its_head_trains(device):
    backbone, head, x = conv_and_norm(device).requires_grad_(False), conv_and_norm(device), images(device)

    @torch.enable_grad()
    def program():
        return torch.autograd.grad(head(backbone(x)).square().mean(), list(head.parameters()))

    check(program, expect={"folds": 1}, tolerance=CLOSE)


def test_constant_that_needs_a_gradient_gets_it(device):
    layer, x = conv(device).requires_grad_(False), images(device)
    gain = constant(device, CHANNELS, 1, 1).requires_grad_()
    program = torch.enable_grad()(lambda: torch.autograd.grad((layer(x) * gain).square().mean(), gain))
    check(program, expect={"folds": 0, "hidden_convs": 1}, tolerance=CLOSE)


def test_output_with_a_second_reader_is_convolved_once(device):
    layer, norm, x = conv(device), eval_norm(device), images(device)

    def program():
        y = layer(x)
        return norm(y), y

    check(program, expect={"folds": 0, "hidden_convs": 1}, tolerance=CLOSE)


def test_folds_though_a_local_variable_holds_the_result_during_the_next_convolution(device):
    first, norm, x = conv(device), eval_norm(device), images(device)
    second = nn.Conv2d(CHANNELS, x.shape[1], 1).to(device)

    def layer(x, keep=False):
        hidden = first(x)
        return second(norm(hidden).relu()), hidden if keep else None

    check(lambda: layer(layer(x)[0]), expect={"folds": 2, "hidden_convs": 4}, tolerance=CLOSE)
    check(lambda: layer(layer(x)[0], keep=True), expect={"folds": 1, "hidden_convs": 4}, tolerance=CLOSE)


def test_shared_weight_folds_apart_at_each_call_site(device):
    layer, left, right, x = conv(device), eval_norm(device), eval_norm(device), images(device)

    def program():
        return left(layer(x)), right(layer(x)), layer(x), layer(x) * 2, layer(x) * 3

    check(program, expect={"folds": 4, "hidden_convs": 5}, tolerance=CLOSE)


def test_one_weight_serves_convolutions_with_different_settings(device):
    weight, norm, x = conv(device).weight, eval_norm(device), images(device)

    def program():
        settings = ({}, {"stride": 2}, {"padding": 2}, {"dilation": 2})
        outputs = [norm(F.conv2d(x, weight, **options)) for options in settings]
        return outputs, norm(F.conv_transpose2d(x, weight)), norm(F.conv2d(x, weight.transpose(0, 1)))

    check(program, expect={"folds": 6}, tolerance=CLOSE)


def test_folded_weights_serve_other_input_sizes(device):
    net = conv_and_norm(device)
    batches = [images(device, batch=batch, size=size) for batch, size in ((2, 8), (1, 40), (5, 3), (2, 8))]
    check(lambda: [net(x) for x in batches], expect={"folds": 4}, tolerance=CLOSE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_folds_under_autocast(device, dtype):
    net, x = conv_and_norm(device), images(device)
    check(torch.autocast(device, dtype)(lambda: net(x)), expect={"folds": 1}, tolerance=HALF)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_convolution_folds_a_float32_norm(device, dtype):
    layer, norm, x = conv(device, dtype=dtype), eval_norm(device), images(device, dtype=dtype)
    check(lambda: norm(layer(x)), expect={"folds": 1}, tolerance=HALF)


def test_half_precision_constants_are_applied_after_the_sums_with_eagers_rounding(device):
    # In bfloat16 the weight rounds to 1, but its exact product with 1.5 would round to the next value up.
    layer = nn.Conv2d(CHANNELS, CHANNELS, 1, bias=False, device=device)
    layer.weight.copy_(torch.eye(CHANNELS).view_as(layer.weight) * (1 + 0.9 * 2**-8))
    x = torch.ones_like(images(device))
    check(
        torch.autocast(device, torch.bfloat16)(lambda: layer(x) * 1.5), expect={"folds": 1}, tolerance=EXACT
    )


@pytest.mark.parametrize(
    ("weight", "scale", "level"), [(200, 1000, 1e-4), (1e-4, 1e-4, 1000)], ids=["overflow", "underflow"]
)
def test_scale_may_be_one_that_float16_weights_could_not_hold(device, weight, scale, level):
    layer = conv(device, bias=False, dtype=torch.float16)
    layer.weight.fill_(weight)
    x = torch.full_like(images(device, dtype=torch.float16), level)
    check(
        lambda: layer(x) * scale, expect={"folds": 1, "hidden_convs": 1}, tolerance={"rtol": 1e-2, "atol": 0}
    )


@pytest.mark.parametrize("value", [float("inf"), float("nan")])
@pytest.mark.parametrize("op", [torch.mul, torch.add], ids=["mul", "add"])
def test_declines_constants_that_are_not_finite(device, op, value):
    layer, x, c = conv(device), images(device), constant(device, CHANNELS, 1, 1)
    c[3] = value
    check(lambda: op(layer(x), c), expect={"folds": 0, "hidden_convs": 1}, tolerance=CLOSE)


def test_declines_division_by_zero(device):
    layer, x = conv(device), images(device)
    check(lambda: layer(x) / 0, expect={"folds": 0, "hidden_convs": 1})


def test_cast_that_rounds_ends_the_chain(device):
    layer, x = conv(device), images(device)
    check(lambda: layer(x).half().float() * 2, expect={"folds": 0, "hidden_convs": 1}, tolerance=HALF)


def test_float64_folds_to_its_own_precision(device):
    net, x = conv_and_norm(device).double(), images(device, dtype=torch.float64)
    check(lambda: net(x), expect={"folds": 1}, tolerance={"rtol": 1e-12, "atol": 1e-12})


def test_parameters_are_never_altered(device):
    net, x = conv_and_norm(device), images(device)
    before = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    versions = [p._version for p in net.parameters()]
    check(lambda: net(x), expect="folds", tolerance=CLOSE)
    assert_same(dict(net.state_dict()), before, rtol=0, atol=0)
    assert [p._version for p in net.parameters()] == versions
