"""The hidden layout passes from one convolution to the next through all that conv nets put between them."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import eagerlayout
from tests.support import check, state_of

TOLERANCE = {"rtol": 1e-3, "atol": 1e-3}


class Apply(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.parts)


def op(function):
    return lambda channels: Apply(function)


def shuffle_by_views(x):
    batch, channels, height, width = x.shape
    groups = 2 - channels % 2
    return x.view(batch, groups, -1, height, width).transpose(1, 2).contiguous().view(x.shape)


def split_and_join(x):
    first, *rest = x.chunk(2, 1)
    return torch.cat([*rest, first.relu()], 1)


def squeeze_excite(channels):
    gate = nn.Sequential(nn.Conv2d(channels, 2, 1), nn.SiLU(), nn.Conv2d(2, channels, 1), nn.Sigmoid())
    return Apply(lambda x, gate: x * gate(x.mean((2, 3), keepdim=True)), gate)


def as_tokens(x, norm):
    return norm(x.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(x.shape)


# These keep the layout with torch's own kernels.
BY_LAYOUT = {
    "relu": lambda c: nn.ReLU(inplace=True),
    "residual": op(lambda x: x + F.silu(x)),
    "batch norm": nn.BatchNorm2d,
    "frozen batch norm": lambda c: nn.BatchNorm2d(c).eval(),
    "max pool": lambda c: nn.MaxPool2d(3, 2, 1),
    "average pool": lambda c: nn.AvgPool2d(2),
    "adaptive average pool": lambda c: nn.AdaptiveAvgPool2d(3),
    "adaptive max pool": lambda c: nn.AdaptiveMaxPool2d(3),
    "global pool": lambda c: nn.AdaptiveAvgPool2d(1),
    "mean": op(lambda x: x.mean(2, keepdim=True)),
    "sum": op(lambda x: x.sum(1, keepdim=True)),
    "nearest": lambda c: nn.Upsample(scale_factor=2),
    "nearest exact": lambda c: nn.Upsample(scale_factor=1.5, mode="nearest-exact"),
    "bilinear": lambda c: nn.Upsample(scale_factor=2, mode="bilinear"),
    "bicubic": lambda c: nn.Upsample(scale_factor=2, mode="bicubic"),
    "zero pad": lambda c: nn.ZeroPad2d((1, 2, 0, 1)),
    "reflection pad": lambda c: nn.ReflectionPad2d(1),
    "replication pad": lambda c: nn.ReplicationPad2d(1),
    "cat": op(lambda x: torch.cat([x, x.relu()], 1)),
    "long cat": op(lambda x: torch.cat([x * scale for scale in range(6)], 1)),
    "split": op(split_and_join),
    "pixel shuffle": op(lambda x: F.pixel_shuffle(torch.cat([x, -x] * 2, 1), 2)),
    "pixel unshuffle": lambda c: nn.PixelUnshuffle(2),
    "channel shuffle": lambda c: nn.ChannelShuffle(2 - c % 2),
    "squeeze-excite": squeeze_excite,
}
BY_KERNELS = {
    "group norm": lambda c: nn.GroupNorm(2 - c % 2, c),
    "instance norm": lambda c: nn.InstanceNorm2d(c, affine=True),
    "layer norm": lambda c: Apply(
        lambda x, norm: norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), nn.LayerNorm(c)
    ),
    "layer norm of an image": op(lambda x: F.layer_norm(x, x.shape[1:])),
    "tokens": lambda c: Apply(as_tokens, nn.LayerNorm(c)),
    "softmax": lambda c: nn.Softmax(1),
    "crop": op(lambda x: x[:, :, 1:-1, 2:]),
    "subsample": op(lambda x: x[:, :, ::2, ::2]),
    "some channels": op(lambda x: x[:, :5]),
    "shuffle by views": op(shuffle_by_views),
    "dropout": lambda c: nn.Dropout(0.25),
    "channel dropout": lambda c: nn.Dropout2d(0.25),
    "transpose": op(lambda x: x.transpose(2, 3)),
    "flatten": op(lambda x: x.flatten(2).relu().unflatten(2, (8, -1))),
    "contiguous": op(lambda x: x.contiguous(memory_format=torch.channels_last).contiguous()),
}
LAYERS = BY_LAYOUT | BY_KERNELS

VOLUMES = {
    "batch norm": nn.BatchNorm3d,
    "group norm": lambda c: nn.GroupNorm(2, c),
    "max pool": lambda c: nn.MaxPool3d(2),
    "average pool": lambda c: nn.AvgPool3d(2),
    "adaptive average pool": lambda c: nn.AdaptiveAvgPool3d(2),
    "nearest": lambda c: nn.Upsample(scale_factor=2),
    "trilinear": lambda c: nn.Upsample(scale_factor=2, mode="trilinear"),
    "replication pad": lambda c: nn.ReplicationPad3d(1),
}


def between_convolutions(make_layer, device, *, channels=8, sizes=(6, 8), memory_format=None):
    """A program that trains the layer for a step, and returns all that the step made."""
    conv = {2: nn.Conv2d, 3: nn.Conv3d}[len(sizes)]
    x = torch.randn(2, 4, *sizes)
    model = nn.Sequential(conv(4, channels, 3, padding=1), make_layer(channels))
    model.append(conv(model(x).size(1), 4, 3, padding=1))
    gradient = torch.randn_like(model(x)).to(device)
    x, model = x.to(device), model.to(device)
    if memory_format:
        x, model = x.contiguous(memory_format=memory_format), model.to(memory_format=memory_format)
    x.requires_grad_()

    def program():
        output = model(x)
        return output, torch.autograd.grad(output, [x, *model.parameters()], gradient)

    return program


SURVIVES = {"restores": 0, "hidden_convs": lambda count: count >= 2}


@pytest.mark.parametrize("batch", [1, 2])
def test_a_pad_that_only_crops_has_eagers_strides(forced, batch):
    layer, x = nn.Conv2d(4, 3, 1), torch.randn(batch, 4, 3, 3)

    def program():
        crops = itertools.product((0, -1, -2, -3), repeat=3)
        return [nn.functional.pad(layer(x), (0, w, h, 0, 0, c)) for w, h, c in crops]

    check(program, expect={"hidden_convs": 64, "restores": lambda count: count < 64}, tolerance=TOLERANCE)


@pytest.mark.parametrize("name", LAYERS)
def test_the_layout_survives(device, name):
    program = between_convolutions(LAYERS[name], device)
    check(program, expect=SURVIVES | {"launches": bool}, tolerance=TOLERANCE, repeats=1)


@pytest.mark.parametrize("name", VOLUMES)
def test_the_layout_survives_in_3d(device, name):
    program = between_convolutions(VOLUMES[name], device, sizes=(4, 2, 6))
    check(program, expect=SURVIVES, tolerance=TOLERANCE, repeats=1)


def test_adaptive_max_pool3d_has_only_a_contiguous_kernel(device):
    program = between_convolutions(lambda c: nn.AdaptiveMaxPool3d(2), device, sizes=(4, 2, 6))
    check(program, expect=SURVIVES | {"restores": 1}, tolerance=TOLERANCE, repeats=1)


@pytest.mark.parametrize("name", LAYERS)
def test_without_kernels(name):
    program = between_convolutions(LAYERS[name], "cpu", sizes=(24, 32))
    check(program, expect=SURVIVES if name in BY_LAYOUT else "hidden_convs", tolerance=TOLERANCE)


# The stride rules differ between devices, but not between an interpreted kernel and the ATen fallback.
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("name", LAYERS)
def test_a_channels_last_program(forced, where, name):
    program = between_convolutions(LAYERS[name], where, memory_format=torch.channels_last)
    check(
        program,
        expect={"restores": 0, "replays" if where == "cpu" else "launches": bool},
        tolerance=TOLERANCE,
    )


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("name", LAYERS)
def test_one_channel(forced, where, name):
    # Strides that fit both formats leave some of cuDNN's backward passes to eager.
    expect = SURVIVES | {"hidden_convs": bool}
    check(between_convolutions(LAYERS[name], where, channels=1), expect=expect, tolerance=TOLERANCE)


@pytest.mark.parametrize(
    "expression",
    [
        "F.channel_shuffle(y, 1)",
        "F.channel_shuffle(y, 4)",
        "F.pixel_shuffle(y, 1)",
        "F.pixel_unshuffle(y, 1)",
        "F.pad(y, (0, 0))",
        "F.pad(y, (0, 0, 0, 0), 'reflect')",
        "F.pad(y, (0, 0, 0, 0), 'replicate')",
        "F.interpolate(y, scale_factor=1)",
        "F.interpolate(y, scale_factor=1, mode='bilinear')",
        "F.interpolate(y, scale_factor=1, mode='bicubic')",
        "F.avg_pool2d(y, 1)",
        "F.max_pool2d(y, 1)",
        "F.adaptive_avg_pool2d(y, (3, 5))",
        "torch.cat([y], 1)",
    ],
)
def test_an_op_with_nothing_to_do_aliases_its_input_just_as_in_eager(device, expression):
    layer, x = nn.Conv2d(4, 4, 1, device=device), torch.randn(2, 4, 3, 5, device=device)

    def program():
        y = layer(x)
        return y, eval(expression)

    check(program, expect="hidden_convs", tolerance=TOLERANCE)


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x.mT, lambda x: x[:1, :, ::2], lambda x: x[:, :1].expand(-1, 2, -1)]
)
def test_a_pad_of_nothing_is_a_copy_that_fuses(device, view):
    x = torch.randn(2, 3, 5, device=device)
    check(lambda: F.pad(view(x * 2), (0, 0, 0, 0)), expect={"launches": 1})


def test_a_shuffle_that_returns_its_input_costs_later_shuffles_nothing(device):
    x = torch.randn(2, 4, 3, 5, device=device)
    check(lambda: F.channel_shuffle(x * 2, 1), expect="launches")
    check(between_convolutions(LAYERS["channel shuffle"], device), expect=SURVIVES, tolerance=TOLERANCE)


def test_opposite_permutations_cancel(device):
    x, weight = (
        torch.randn(2, 4, 6, 8, device=device),
        torch.randn(4, 4, 1, 1, device=device).requires_grad_(),
    )
    with eagerlayout.enable():
        y = F.conv2d(x, weight)
        eagerlayout.reset_stats()
        back = y.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2).contiguous()
        assert back.is_contiguous()
        assert state_of(F.conv2d(back, weight)) == "hidden"
        stats = eagerlayout.stats()
    assert (stats.restores, stats.launches, stats.replays) == (0, 0, 0)


def test_an_empty_batch_is_never_converted(device):
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)).to(device)
    x = torch.randn(2, 4, 6, 8, device=device)
    check(lambda: model[1:](model[0](x)[:0]), expect={"hidden_convs": 1, "restores": 0})
    check(lambda: model(x[:0]), expect={"hidden_convs": 0, "restores": 0})


@pytest.mark.gpu
def test_eval_batch_norm_differentiates_with_the_statistics_that_it_used(forced):
    """Eager's contiguous kernel reads them anew, and so gives the gradient of another function."""
    image, grad = torch.randn(2, 4, 8, 5, 5, device="cuda")
    kernel, weight = torch.randn(8, 8, 1, 1, device="cuda"), torch.rand(8, device="cuda")

    def gradients(factor):
        mean, variance = torch.ones(2, 8, device="cuda")
        leaves = image.detach().requires_grad_(), weight.detach().requires_grad_()
        y = F.batch_norm(F.conv2d(leaves[0], kernel), mean, variance, leaves[1])
        mean.data.mul_(factor)
        variance.data.mul_(factor)
        return torch.autograd.grad(y, leaves, grad)

    with eagerlayout.enable():
        got = gradients(2)
    assert eagerlayout.stats().hidden_convs == 2
    torch.testing.assert_close(got, gradients(1), **TOLERANCE)
