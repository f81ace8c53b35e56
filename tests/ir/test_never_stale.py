"""After any change to the weights, the next call sees it."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import eagerlayout
from tests.networks import conv_and_norm, images
from tests.raw_memory import write_floats
from tests.support import CLOSE, HALF, assert_same


def optimizer_step(kind, **options):
    def change(net, x):
        for parameter in net.parameters():
            parameter.grad = torch.ones_like(parameter)
        kind(net.parameters(), lr=0.05, **options).step()

    return change


def load_state_dict(**options):
    return lambda net, x: net.load_state_dict(conv_and_norm(x.device).state_dict(), **options)


def swap_data(net, x):
    net[0].weight.data = net[0].weight.data.flip(0)


def swap_tensors(net, x):
    torch.utils.swap_tensors(net[0].weight, nn.Parameter(torch.randn_like(net[0].weight) / 20))


def replace_parameter(net, x):
    net[0].weight = nn.Parameter(-net[0].weight)


def merge_lora(net, x):
    up, down = torch.randn(16, 2, device=x.device), torch.randn(2, 16 * 9, device=x.device)
    net[0].weight.data += (up @ down).view_as(net[0].weight) / 50


def update_ema(net, x):
    torch._foreach_lerp_(list(net.parameters()), list(conv_and_norm(x.device).parameters()), 0.5)


def train_then_eval(net, x):
    net.train()(x * 3 + 1)
    net.eval()


def round_trip_through_half(net, x):
    net[0].weight.add_(8)
    net.bfloat16().float()
    net[0].weight.sub_(8)


def write_through_numpy(net, x):
    net[0].weight.detach().numpy()[0] *= -1


def write_through_dlpack(net, x):
    torch.from_dlpack(net[0].weight.detach()).neg_()


def write_through_the_address(net, x):
    write_floats(net[1].bias.data_ptr(), [5.0] * 16, x.device)


def free_and_refill(net, x):
    values, storage = -net[0].weight, net[0].weight.untyped_storage()
    size = storage.nbytes()
    storage.resize_(0)
    storage.resize_(size)
    net[0].weight.data.copy_(values)


def grow_and_write(net, x):
    storage = net[0].weight.untyped_storage()
    storage.resize_(2 * storage.nbytes())
    net[0].weight.data.neg_()


def change_eps(net, x):
    net[1].eps += 0.5


CHANGES = {
    "sgd": optimizer_step(torch.optim.SGD, foreach=False),
    "foreach adam": optimizer_step(torch.optim.Adam, foreach=True),
    "fused adam": optimizer_step(torch.optim.Adam, fused=True),
    "fused sgd": optimizer_step(torch.optim.SGD, fused=True),
    "load_state_dict": load_state_dict(),
    "load_state_dict assign": load_state_dict(assign=True),
    "weight.data": lambda net, x: net[0].weight.data.neg_(),
    "bias.data": lambda net, x: net[0].bias.data.add_(1),
    "one element": lambda net, x: net[0].weight.data[3, 2, 1, 1].add_(1),
    "running_var": lambda net, x: net[1].running_var.data.mul_(2),
    "state_dict": lambda net, x: net.state_dict()["1.running_mean"].add_(1),
    "out=": lambda net, x: torch.neg(net[1].weight, out=net[1].weight),
    "init": lambda net, x: net[0].reset_parameters(),
    "set_": lambda net, x: net[0].weight.set_(-net[0].weight),
    "transpose_": lambda net, x: net[0].weight.transpose_(0, 1),
    "storage": lambda net, x: (
        net[1].bias.untyped_storage().copy_(torch.randn_like(net[1].bias).untyped_storage())
    ),
    "swap .data": swap_data,
    "swap_tensors": swap_tensors,
    "new parameter": replace_parameter,
    "lora": merge_lora,
    "ema": update_ema,
    "train then eval": train_then_eval,
    "to": round_trip_through_half,
    "numpy": write_through_numpy,
    "dlpack": write_through_dlpack,
    "address": write_through_the_address,
    "freed storage": free_and_refill,
    "grown storage": grow_and_write,
    "eps": change_eps,
}


def run(net, x, scope):
    with scope():
        y = net(x)
        y.tolist()
    return y


def assert_current(net, x, *, tolerance=CLOSE):
    """Eager may trip the write barrier, so it runs after the call under test and before the refill."""
    first, want, last = (
        run(net, x, s) for s in (eagerlayout.enable, eagerlayout.disable, eagerlayout.enable)
    )
    assert_same(first, want, **tolerance)
    assert_same(last, want, **tolerance)
    return want


@pytest.mark.parametrize("where", ["inside", "between blocks"])
@pytest.mark.parametrize("name", CHANGES)
@torch.no_grad()
def test_next_call_sees_the_change(device, name, where):
    if name == "numpy" and device == "cuda":
        pytest.skip("numpy has no view of a GPU's memory")
    with eagerlayout.enable() if where == "inside" else contextlib.nullcontext():
        net, x = conv_and_norm(device), images(device)
        before = assert_current(net, x)
        assert eagerlayout.stats().folds == 2
        CHANGES[name](net, x)
        assert not torch.allclose(assert_current(net, x), before, **CLOSE)
        CHANGES[name](net, x)
        assert_current(net, x)


@pytest.mark.parametrize("name", ["weight.data", "fused adam", "swap .data", "train then eval"])
@torch.no_grad()
def test_next_call_under_autocast_sees_the_change(device, name):
    net, x = conv_and_norm(device), images(device)
    with eagerlayout.enable():
        for _ in range(2):
            with torch.autocast(device, torch.bfloat16):
                assert_current(net, x, tolerance=HALF)
            CHANGES[name](net, x)
    assert eagerlayout.stats().folds == 4


@pytest.mark.parametrize("name", ["weight.data", "fused adam", "running_var", "freed storage", "address"])
@torch.no_grad()
def test_call_that_is_still_pending_keeps_the_old_weights(device, name):
    net, x = conv_and_norm(device), images(device)
    want = copy.deepcopy(net)(x)
    with eagerlayout.enable():
        got = net(x)
        assert eagerlayout.stats().hidden_convs == 0
        CHANGES[name](net, x)
    assert_same(got, want, **CLOSE)
    assert eagerlayout.stats().hidden_convs == 1


@pytest.mark.parametrize("exported", ["before", "after"])
@pytest.mark.parametrize("tensor", ["0.weight", "1.running_mean"])
@torch.no_grad()
def test_every_write_through_a_kept_array_is_seen(forced, tensor, exported):
    net, x = conv_and_norm(), images()
    if exported == "after":
        assert_current(net, x)
    array = net.state_dict()[tensor].numpy()
    for _ in range(3):
        assert_current(net, x)
        array *= -1.5
    assert eagerlayout.stats().folds > 0


@torch.no_grad()
def test_every_write_through_a_kept_address_is_seen(device):
    net, x = conv_and_norm(device), images(device)
    assert_current(net, x)
    address = net[0].weight.data_ptr()
    for value in range(3):
        write_floats(address, [value] * 4, device)
        assert_current(net, x)
    assert eagerlayout.stats().folds > 0


@torch.no_grad()
def test_new_model_at_a_dead_ones_address_gets_its_own_weights(device):
    x = images(device)
    for _ in range(8):
        assert_current(conv_and_norm(device), x)
    assert eagerlayout.stats().folds == 16


@pytest.mark.gpu
@torch.no_grad()
def test_model_may_move_between_devices(forced):
    net, x = conv_and_norm(), images()
    for device in ("cuda", "cpu", "cuda"):
        assert_current(net.to(device), x.to(device))
        net[0].weight.neg_()
    assert eagerlayout.stats().folds == 6
