"""Autograd's features, on hidden and pending values."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import eagerlayout
from tests.networks import classifier, conv, images, loss_of
from tests.support import CLOSE, assert_same, check, raised

OPTIMISED = {"hidden_convs": bool, "launches": bool}


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def test_hooks_see_eagers_tensors_and_may_replace_them(device):
    def program():
        model, seen = classifier(device), []
        model[0].register_forward_hook(lambda module, inputs, output: seen.append(output))
        model[3].register_forward_pre_hook(lambda module, inputs: inputs[0] * 2)
        model[3].register_full_backward_hook(lambda module, into, out_of: seen.append((into, out_of)))
        model[0].weight.register_hook(lambda grad: grad.view(-1).flip(0).view_as(grad))
        model[3].weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.mul_(2)))
        loss_of(model, device).backward()
        return seen, gradients(model)

    check(program, expect=OPTIMISED, tolerance=CLOSE)


def test_retain_grad_and_retain_graph(device):
    def program():
        model = classifier(device)
        middle = model[:3](images(device))
        middle.retain_grad()
        loss = model[3:](middle).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return middle.grad, gradients(model), raised(loss.backward)

    check(program, expect=OPTIMISED, tolerance=CLOSE)


@pytest.mark.filterwarnings("ignore:Error detected in", "ignore:Anomaly Detection")
def test_anomaly_mode_names_the_op_that_made_a_nan(device):
    def program():
        layer = conv(device)
        with torch.autograd.detect_anomaly():
            layer(images(device)).tanh().sum().backward()
            error = raised((layer(images(device)) * 2).sqrt().sum().backward)
        assert "SqrtBackward0" in error[1]
        return error, gradients(layer)

    check(program, expect=OPTIMISED, tolerance=CLOSE)


def test_gradient_penalty_differentiates_twice(device):
    def program():
        model, x = classifier(device), images(device, requires_grad=True)
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        (slope.square().sum() * 100).backward()
        return slope, x.grad, gradients(model)

    check(program, expect=OPTIMISED, tolerance=CLOSE)


def keep_convolutions(context, op, *args, **kwargs):
    is_convolution = op is torch.ops.aten.convolution.default
    return CheckpointPolicy.MUST_SAVE if is_convolution else CheckpointPolicy.PREFER_RECOMPUTE


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "saved tensor hooks": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": lambda: create_selective_checkpoint_contexts(keep_convolutions),
    },
}


@pytest.mark.parametrize("flavour", CHECKPOINTS)
def test_checkpointing_with_dropout(device, flavour):
    def program():
        model = classifier(device)
        block = nn.Sequential(conv(device), nn.Dropout(0.3), nn.SiLU(), conv(device))
        middle = checkpoint(block, model[:3](images(device)), **CHECKPOINTS[flavour])
        model[3:](middle).square().sum().backward()
        return middle, gradients(model), gradients(block), torch.rand(3, device=device)

    check(program, expect=OPTIMISED, tolerance=CLOSE)


def test_activations_may_be_saved_on_the_cpu(device):
    def program():
        model = classifier(device)
        with torch.autograd.graph.save_on_cpu(pin_memory=device == "cuda"):
            loss = loss_of(model, device)
        loss.backward()
        return gradients(model)

    check(program, expect=OPTIMISED, tolerance=CLOSE)


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        gate = x.sigmoid()
        ctx.save_for_backward(x)
        ctx.gate = gate
        return x * gate

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * ctx.gate * (1 + x * (1 - ctx.gate))


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


@pytest.mark.parametrize("function", [Swish, DoubleInPlace, ReverseGradient])
def test_custom_function(device, function):
    def program():
        first, second = conv(device), conv(device)
        before = first(images(device))
        after = function.apply(before)
        second(after).square().mean().backward()
        return before, after, gradients(first), gradients(second)

    check(program, expect=OPTIMISED, tolerance=CLOSE)


def test_write_to_a_view_is_differentiated(device):
    def program():
        layer = conv(device)
        y = layer(images(device))
        y[:, :4].mul_(2).add_(1)
        y[0, 5] = 1
        y.square().mean().backward()
        return y, gradients(layer)

    check(program, expect=OPTIMISED, tolerance=CLOSE)


@pytest.mark.parametrize("inside", ["forward", "backward"])
def test_block_may_cover_half_of_a_step(device, inside):
    def program(scopes):
        torch.manual_seed(0)
        model = classifier(device)
        with scopes.get("forward", eagerlayout.disable)():
            loss = loss_of(model, device)
        with scopes.get("backward", eagerlayout.disable)():
            loss.backward()
        return loss, gradients(model), model.state_dict()

    assert_same(program({inside: eagerlayout.enable}), program({}), **CLOSE)
    assert eagerlayout.stats().hidden_convs == 2


def test_forward_mode_differentiation(device):
    def program():
        layer = conv(device)
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(layer(images(device)), images(device) * 2)
            return tuple(forward_ad.unpack_dual(layer(dual).tanh() * 2))

    check(program, expect=OPTIMISED, tolerance=CLOSE)


TRANSFORMS = {
    "grad": lambda f, weight, x: torch.func.grad(f)(weight, x),
    "per-sample grad": lambda f, weight, x: torch.vmap(torch.func.grad(f), (None, 0))(weight, x[:, None]),
    "ensemble": lambda f, weight, x: torch.vmap(f, (0, None))(torch.stack([weight, -weight]), x),
    "jvp": lambda f, weight, x: torch.func.jvp(f, (weight, x), (weight * 2, x + 1)),
    "jacrev": lambda f, weight, x: torch.func.jacrev(f, argnums=1)(weight, x),
    "functionalize": lambda f, weight, x: torch.func.functionalize(f)(weight, x),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_function_transform(device, transform):
    def loss(weight, x):
        return F.conv2d(x, weight, padding=1).mul_(2).tanh().square().mean()

    def program():
        layer = conv(device).requires_grad_(False)
        return TRANSFORMS[transform](loss, layer.weight.detach(), layer(images(device)))

    check(program, expect=OPTIMISED, tolerance=CLOSE)


def test_gradcheck_passes(forced):
    x, weight = (
        torch.randn(s, dtype=torch.float64, requires_grad=True) for s in ((1, 2, 3, 3), (2, 2, 2, 2))
    )
    with eagerlayout.enable():
        assert torch.autograd.gradcheck(
            lambda x, w: F.conv2d(x, w).tanh() * 2, (x, weight), check_batched_grad=True
        )
    assert eagerlayout.stats().hidden_convs > 0
