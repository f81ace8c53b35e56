"""How long folded weights are kept, and for whom."""

import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import eagerlayout
from tests.networks import conv_and_norm, images
from tests.processes import run_python
from tests.support import CLOSE, check

# Large enough for the default thresholds.
SIZE = 16


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def folds_computed(call):
    """How many times `call` works out a folded weight and bias, each of which it checks with `isfinite`."""
    with torch.autograd.profiler.profile() as profile:
        call()
    return sum(event.name == "aten::isfinite" for event in profile.function_events) / 2


def test_weights_on_the_cpu_are_folded_once_for_all_calls_and_blocks():
    net, x = conv_and_norm(), images(size=SIZE)

    def serve():
        for _ in range(3):
            with eagerlayout.enable():
                net(x).tolist()
                net(x).tolist()
            gc.collect(1)

    assert folds_computed(serve) == 1
    assert eagerlayout.stats().folds == 6


def leave_a_block():
    with eagerlayout.enable():
        pass


@pytest.mark.parametrize(
    "occasion", [leave_a_block, gc.collect, pytest.param(torch.cuda.empty_cache, marks=pytest.mark.gpu)]
)
def test_cache_dies_with_its_weights(device, occasion):
    net, x = conv_and_norm(device), images(device)
    storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in net.state_dict().values()]
    with eagerlayout.enable():
        net(x).tolist()
    assert eagerlayout.stats().folds == 1
    del net
    occasion()
    assert all(storage.expired() for storage in storages)


@pytest.mark.gpu
@pytest.mark.parametrize("built", ["inside", "outside"])
def test_gpu_memory_returns_when_a_model_is_dropped(forced, built):
    x = images("cuda")

    def use_a_model():
        net = eagerlayout.enable(conv_and_norm)("cuda") if built == "inside" else conv_and_norm("cuda")
        with eagerlayout.enable(), torch.autocast("cuda", torch.bfloat16):
            net(x).tolist()
        del net
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_allocated()

    first = use_a_model()
    assert use_a_model() <= first
    assert eagerlayout.stats().folds == 2


def test_gives_up_on_weights_that_keep_changing_and_returns_when_they_settle():
    net, x = conv_and_norm(), images(size=SIZE)
    with eagerlayout.enable():
        for _ in range(100):
            net[0].weight.neg_()
            net(x).sum().item()
        assert 0 < eagerlayout.stats().folds < 15
        for _ in range(200):
            net(x).sum().item()
    check(lambda: net(x), expect={"folds": 1}, tolerance=CLOSE)


@pytest.mark.parametrize("kind", ["scalar", "tensor"])
def test_gives_up_on_a_constant_that_keeps_changing(kind):
    net, x = conv_and_norm(), images(size=SIZE)

    @eagerlayout.enable
    def modulate():
        for step in range(100):
            (net(x) * (step + 1.0 if kind == "scalar" else torch.rand(16, 1, 1))).sum().item()

    assert folds_computed(modulate) < 50
    assert eagerlayout.stats().hidden_convs == 100


def test_cache_takes_nothing_beyond_its_limit():
    run_python("""
        import torch
        from eagerlayout import enable, stats
        from eagerlayout.config import limits
        from tests.networks import conv_and_norm, images
        from tests.support import CLOSE, check

        nets, x = [conv_and_norm() for _ in range(5)], images(size=16)
        object.__setattr__(limits.LIMITS, "weight_cache_bytes", 2 * nets[0][0].weight.nbytes)
        with torch.no_grad():
            check(lambda: [net(x) for net in nets], expect={"folds": 2, "hidden_convs": 5}, tolerance=CLOSE)
    """)


def through_torch_load(**options):
    def load(state, path, device):
        torch.save(state, path)
        return torch.load(path, map_location=device, **options)

    return load


def through_safetensors(state, path, device):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_file(state, path)
    return safetensors.load_file(path, device=device)


LOADERS = {
    "torch.load": through_torch_load(),
    "mmap": through_torch_load(mmap=True),
    "safetensors": through_safetensors,
    "shared memory": lambda state, path, device: {name: t.share_memory_() for name, t in state.items()},
}


@pytest.mark.parametrize("where", ["inside", "outside"])
@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_loaded_weights_fold_with_default_settings_and_stay_changeable(device, loader, where, tmp_path):
    net, x = conv_and_norm(device), images(device, size=SIZE)
    with eagerlayout.enable() if where == "inside" else eagerlayout.disable():
        state = LOADERS[loader](conv_and_norm(device).state_dict(), tmp_path / "weights", device)
        net.load_state_dict(state, assign=True)
    for _ in range(2):
        check(lambda: net(x), expect={"folds": 1}, tolerance=CLOSE, repeats=3)
        assert folds_computed(eagerlayout.enable(lambda: net(x))) == 0
        net[0].weight.neg_()
        net[1].running_mean.add_(1)
