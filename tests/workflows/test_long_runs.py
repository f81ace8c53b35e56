"""Memory stays flat, and work linear, however long a program runs."""

import ctypes
import gc
import itertools
import random
import sys

import pytest
import torch

import eagerlayout
from eagerlayout.runtime import process
from tests.lazy import plain
from tests.networks import classifier, images

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class _MallocInfo(ctypes.Structure):
    _fields_ = (
        ("_arena_and_counts", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("_small_blocks", ctypes.c_size_t * 2),
        ("in_use", ctypes.c_size_t),
        ("_free", ctypes.c_size_t * 2),
    )


def host_bytes():
    """What has been handed out, which unlike the resident size does not depend on fragmentation."""
    mallinfo2 = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if mallinfo2 is None:
        pytest.skip("needs glibc 2.33")
    mallinfo2.restype = _MallocInfo
    info = mallinfo2()
    return info.in_use + info.mapped + process.start().extension.arena_bytes()


def memory(device):
    eagerlayout.wait_for_kernels()
    gc.collect()
    on_gpu = torch.cuda.memory_allocated() if device == "cuda" else 0
    return {"host": host_bytes(), "objects": sys.getallocatedblocks(), "gpu": on_gpu}


def host_slack(device):
    """Each command in a GPU's ring keeps room for the most arguments that it has had."""
    return 1 << (20 if device == "cuda" else 18)


def assert_flat(before, after, **slack):
    growth = {name: after[name] - before[name] for name in before}
    assert all(growth[name] <= slack[name] for name in growth), growth


def trainer(device):
    model = classifier(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def train(shapes):
        for batch, size in shapes:
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = model.train()(images(device, batch=batch, size=size)).square().mean()
                with torch.no_grad():
                    model.eval()(images(device, batch=batch, size=size)).tolist()
            (loss * random.random()).backward()
            optimizer.step()

    return train


@pytest.mark.parametrize("device", DEVICES)
def test_memory_is_flat_within_one_long_block(forced, device):
    train, shapes = trainer(device), [(2, 8), (3, 12), (5, 8), (2, 12)]
    with eagerlayout.enable():
        train(shapes * 20)
        before = memory(device)
        train(shapes * 100)
        assert_flat(before, memory(device), host=host_slack(device), objects=200, gpu=1 << 16)
    assert eagerlayout.stats().hidden_convs == 120 * len(shapes) * 6


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_memory_is_flat_over_ten_thousand_steps_of_changing_shapes(device):
    train, shapes = trainer(device), list(itertools.product(range(2, 12), range(16, 26)))
    with eagerlayout.enable():
        train(shapes * 5)
        before = memory(device)
        train(random.Random(0).choices(shapes, k=10_000))
        assert_flat(before, memory(device), host=4 << 20, objects=1000, gpu=1 << 20)
    assert eagerlayout.stats().hidden_convs > 10_000


def extend(x, ops):
    for _ in range(ops):
        x = x + 1
    return x


@pytest.mark.parametrize("device", DEVICES)
def test_million_op_chain_that_is_never_read_takes_bounded_memory_and_linear_work(forced, device):
    def work():
        stats = eagerlayout.stats()
        return stats.launches + stats.replays

    with eagerlayout.enable():
        x = extend(torch.zeros(8, device=device), 10_000)
        before, early_work = memory(device), work()
        x = extend(x, 990_000)
        assert_flat(before, memory(device), host=host_slack(device), objects=200, gpu=1 << 12)
        assert 0 < work() <= 101 * early_work
    assert x.tolist() == [1_000_000] * 8


@pytest.mark.parametrize("kept", ["last", "all"])
def test_each_op_of_a_chain_runs_a_bounded_number_of_times(device, kept):
    with eagerlayout.enable():
        values = [plain(device, (8,))]
        for _ in range(500):
            values.append(values[-1] + 1)
            if kept == "last":
                del values[0]
    assert 500 <= eagerlayout.stats().fused_ops <= (1 if kept == "last" else 3) * 500


def test_chain_that_doubles_back_on_itself_is_not_exponential(device):
    with eagerlayout.enable():
        x = torch.ones(8, device=device)
        for _ in range(100):
            x = x + x
    assert x.tolist() == [2.0**100] * 8
    assert 0 < eagerlayout.stats().fused_ops <= 101


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("earlier_peak", [None, "in the same block", "in another block"])
def test_unread_results_do_not_keep_their_large_inputs_alive(forced, device, earlier_peak):
    def in_use():
        return torch.cuda.memory_allocated() if device == "cuda" else host_bytes()

    def read_large_tensors():
        for megabytes in (256, 200):
            with eagerlayout.disable():
                large = torch.ones(megabytes << 18, device=device)
            assert (large * 2)[:2].tolist() == [2, 2]

    if earlier_peak == "in another block":
        with eagerlayout.enable():
            read_large_tensors()
    with eagerlayout.enable():
        if earlier_peak == "in the same block":
            read_large_tensors()
        before, peak, log = in_use(), 0, []
        for step in range(200):
            # 4 MB each, so 800 MB in all.
            log.append(torch.empty(1024, 1024, device=device).fill_(1).cumsum(1)[0, :4] * 2)
            # Counting walks the whole heap.
            if step % 7 == 0:
                peak = max(peak, in_use() - before)
    assert peak < 200 << 20
    assert log[0].tolist() == [2, 4, 6, 8]
    assert eagerlayout.stats().launches + eagerlayout.stats().replays > 0
