"""Whatever wrote the weights, by whatever means, the next forward pass uses them."""

import contextlib
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import eagerlayout
from tests.networks import CHANNELS, conv, eval_norm, images
from tests.ops.conv.generated import kernels_of
from tests.raw_memory import native_address, read_floats, write_floats
from tests.support import CLOSE, HALF, assert_same, check


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def conv_net(device, depth=3):
    layers = (each for _ in range(depth) for each in (conv(device), eval_norm(device), nn.ReLU()))
    return nn.Sequential(*layers).eval()


def mlp(device, depth=3):
    return nn.Sequential(
        *(each for _ in range(depth) for each in (nn.Linear(8, 8, device=device), nn.Tanh()))
    )


def native_writer(model):
    """Negates the model's parameters through addresses that are taken now, and unseen."""
    spans = [(native_address(p), p.numel(), p.device) for p in model.parameters()]

    def write():
        for address, count, device in spans:
            with torch._C._DisableTorchDispatch():
                values = read_floats(address, count, device).neg().tolist()
            write_floats(address, values, device)

    return write


def mixed_precision(device, enabled=True):
    return torch.autocast(device, torch.bfloat16, enabled=enabled, cache_enabled=False)


MODELS = {"folded": (conv_net, False), "cast and normalised": (conv_net, True), "cast linear": (mlp, True)}


def check_passes(device, name, passes):
    """`passes(models, writers, x)` runs on two new models each time."""
    make, autocast = MODELS[name]

    def program():
        with eagerlayout.disable():
            models, x = [make(device), make(device)], images(device)
        with mixed_precision(device, autocast):
            return passes(models, list(map(native_writer, models)), x)

    check(program, expect="launches", tolerance=HALF if autocast else CLOSE, repeats=1)


def computed(tensor):
    """Runs what is pending below the tensor, with no call that synchronises."""
    # As an extension's call would, this has the launch thread issue all its commands.
    result = tensor.roll(1)
    native_address(result.roll(1))
    return result


@pytest.mark.parametrize("name", MODELS)
def test_native_write_between_two_passes(device, name):
    def passes(models, writers, x):
        return [(computed(models[0](x)), writers[0]())[0] for _ in range(4)]

    check_passes(device, name, passes)


@pytest.mark.parametrize("name", MODELS)
def test_native_write_to_the_second_of_two_models_that_take_turns(device, name):
    def passes(models, writers, x):
        return [(computed(models[0](x)), writers[1](), computed(models[1](x)))[::2] for _ in range(4)]

    check_passes(device, name, passes)


@pytest.mark.parametrize("name", MODELS)
def test_native_write_in_a_loop_that_feeds_on_its_output(device, name):
    def passes(models, writers, x):
        return [(x := computed(models[0](x)), writers[0]())[0] for _ in range(4)]

    check_passes(device, name, passes)


@pytest.mark.parametrize("name", MODELS)
def test_native_write_to_a_head_that_reads_kept_features(device, name):
    def passes(models, writers, x):
        features = computed(models[0](x))
        return [(computed(models[1](features)), writers[1]())[0] for _ in range(5)]

    check_passes(device, name, passes)


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
def test_native_write_with_default_settings(autocast):
    model, x = conv_net("cpu"), images(size=32)
    write = native_writer(model)
    for _ in range(4):
        expect = {"folds": 0 if autocast else 3}
        check(
            mixed_precision("cpu", autocast)(lambda: model(x)),
            expect=expect,
            tolerance=HALF if autocast else CLOSE,
        )
        write()


def test_one_changed_bit_anywhere_in_a_large_weight_is_seen():
    layer, x = nn.Conv2d(128, 64, 3, bias=False), torch.ones(2, 128, 8, 8)
    address, count = native_address(layer.weight), layer.weight.numel()
    for position in (0, 15, 16, 32768, count // 2 + 1, count - 1):
        check(lambda: layer(x) * 3, expect={"folds": 1}, tolerance=CLOSE)
        write_floats(address + 4 * position, [-layer.weight.flatten()[position].item()], "cpu")
    check(lambda: layer(x) * 3, expect={"folds": 1}, tolerance=CLOSE)


@pytest.mark.parametrize("depth", [3, 6])
def test_a_pass_computes_all_its_weights_in_a_few_launches(device, depth):
    model, x = conv_net(device, depth), images(device)
    kernels = kernels_of(mixed_precision(device)(lambda: model(x)), HALF, repeats=3, folds=depth)
    # One casts the image, and one each the weights, the biases and the norms' scales.
    assert sum(not name.startswith("convolution") for name in kernels) <= 4
    assert sum(name.endswith("_batch") for name in kernels) >= 2


def test_a_cast_that_the_program_keeps_is_not_overwritten_by_the_next_pass(device):
    def program():
        with eagerlayout.disable():
            model, x = mlp(device), torch.randn(4, 8, device=device).bfloat16()
        write, kept = native_writer(model), []
        for _ in range(4):
            y = x
            for layer in model[::2]:
                kept.append(layer.weight.bfloat16())
                y = F.linear(y, kept[-1])
            computed(y)
            write()
        return kept

    check(program, expect="launches", repeats=1)


def test_a_head_after_a_recurrent_layer_is_not_computed_at_each_of_its_steps(device):
    cell, head, x = mlp(device, 1), mlp(device, 2), torch.randn(4, 8, device=device)

    @mixed_precision(device)
    def program():
        y = x
        for _ in range(60):
            y = cell(y)
        return head(y)

    kernels = kernels_of(program, HALF, repeats=3, hidden_convs=0)
    # The input, and the head's two weights and two biases, are cast once. The cell's two are cast at each
    # step.
    assert (kernels.count("cast"), kernels.count("cast_batch")) == (5 + 2 * 60, 0)


@contextlib.contextmanager
def serving(request, threads=3):
    stop, served = threading.Event(), threading.Semaphore(0)

    @eagerlayout.enable
    @torch.no_grad()
    def serve():
        while not stop.is_set():
            request()
            served.release()

    workers = [threading.Thread(target=serve, daemon=True) for _ in range(threads)]
    for worker in workers:
        worker.start()
    try:
        assert all(served.acquire(timeout=120) for _ in range(2 * threads))
        yield
    finally:
        stop.set()
        for worker in workers:
            worker.join(120)
    assert not any(worker.is_alive() for worker in workers)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_weights_reloaded_while_other_threads_serve(device):
    def make():
        return nn.Sequential(nn.Conv2d(256, 256, 3, padding=1), nn.ReLU(), nn.Conv2d(256, 256, 3)).to(device)

    model, sources, x = make(), [make(), make()], torch.randn(6, 256, 7, 7, device=device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        for trial in range(12):
            with serving(lambda: model(x).sum().item()):
                model.load_state_dict(sources[trial % 2].state_dict())
            check(lambda: model(x), expect="hidden_convs", tolerance={"rtol": 1e-2, "atol": 1e-2}, repeats=1)


def test_serving_threads_and_a_writer_keep_going():
    model, x = conv_net("cpu", 2), images(size=16)
    state = {name: value.clone() for name, value in model.state_dict().items()}
    with serving(lambda: model(x), threads=4):
        for _ in range(1500):
            model.load_state_dict(state)
    assert eagerlayout.stats().hidden_convs > 0
    assert_same(eagerlayout.enable(lambda: model(x))(), model(x), **CLOSE)


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
def test_weights_reloaded_on_a_side_stream_while_serving(forced, autocast):
    model, x, side = conv_net("cuda"), images("cuda"), torch.cuda.Stream()
    serve = mixed_precision("cuda", autocast)(lambda: model(x).float().cpu())
    new = [torch.randn(CHANNELS, CHANNELS, 3, 3, device="cuda") / 12 for _ in range(3)]
    with eagerlayout.enable():
        serve(), serve()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(500_000_000)
            for layer, weight in zip(model[::3], new, strict=True):
                layer.weight.copy_(weight)
        serve(), serve()
        torch.cuda.synchronize()
    check(serve, expect={"folds": 3}, tolerance=HALF)
