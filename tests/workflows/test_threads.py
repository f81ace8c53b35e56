"""Several threads, each in a block of its own."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import eagerlayout
from eagerlayout.ops import replaced
from eagerlayout.runtime import process
from tests.lazy import hidden, pending, plain, same_as_eager
from tests.networks import classifier, conv, conv_and_norm, images
from tests.support import CLOSE, assert_same, check, state_of

THREADS = 3


def on_threads(function, items):
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(function, items))


def test_each_thread_trains_its_own_model(device):
    jobs = [(classifier(device), images(device)) for _ in range(THREADS)]

    def train(job):
        model, x = copy.deepcopy(job)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    assert_same(on_threads(eagerlayout.enable(train), jobs), list(map(train, jobs)), **CLOSE)
    assert eagerlayout.stats().hidden_convs == THREADS * 2 * 4


def test_threads_serve_one_model(device):
    net, requests = conv_and_norm(device), [images(device) for _ in range(24)]
    serve = torch.inference_mode()(lambda x: net(x).relu())
    assert_same(on_threads(eagerlayout.enable(serve), requests), list(map(serve, requests)), **CLOSE)
    assert eagerlayout.stats().folds > 0


@pytest.mark.parametrize("scope", [eagerlayout.enable, eagerlayout.disable])
def test_threads_write_their_own_parts_of_one_tensor(device, scope):
    def program():
        tensor = hidden(device)
        reader = tensor * 2
        on_threads(scope(lambda channel: tensor[:, channel].add_(channel)), range(16))
        return tensor, reader, pending(device)

    same_as_eager(program)


def test_another_thread_runs_the_backward_pass(device):
    def program():
        leaf = pending(device).requires_grad_()
        on_threads(torch.Tensor.backward, [(leaf * hidden(device)).relu().sum()])
        return leaf.grad

    same_as_eager(program)


@pytest.mark.parametrize("forced_by", ["the next op", "the end of the block", "numpy"])
def test_threads_convolve_side_by_side_on_the_cpu(aten_library, monkeypatch, forced_by):
    both_inside, below = threading.Barrier(2, timeout=30), torch._C._dispatch_keyset_full_after
    layer, x = conv(), images(size=32)

    def meet(keys, *arguments):
        both_inside.wait()
        return torch.ops.aten._convolution.default.redispatch(
            keys & below(torch._C.DispatchKey.BackendSelect), *arguments
        )

    @eagerlayout.enable
    @torch.no_grad()
    def serve(_):
        y = layer(x)
        assert state_of(y) == "pending"
        return {"the next op": y.sum, "the end of the block": y.detach, "numpy": y.numpy}[forced_by]()

    serve(0)
    # Otherwise the sum's kernel could arrive between the two threads' sums, and round one differently.
    eagerlayout.wait_for_kernels()
    # The runtime would leave the op to a kernel of the program's, if it noticed one.
    monkeypatch.setattr(replaced, "has_changed", lambda: False)
    aten_library.impl("_convolution", meet, "BackendSelect", with_keyset=True)
    first, second = on_threads(serve, range(2))
    assert (first == second).all() and eagerlayout.stats().hidden_convs == 3


def test_threads_read_one_pending_tensor():
    net, x = conv_and_norm(), images(size=32)

    @torch.no_grad()
    def program():
        features = net(x).relu() + 1
        head = eagerlayout.enable(torch.no_grad()(lambda scale: net(features * scale).numpy()))
        return [torch.from_numpy(each) for each in on_threads(head, range(6))], features

    check(program, expect={"folds": 7}, tolerance=CLOSE, repeats=10)


def test_leaving_a_block_does_not_go_through_the_results_of_earlier_ones(forced):
    extension, x = process.start().extension, plain("cpu")
    kept = eagerlayout.enable(lambda: [x * 2 for _ in range(200)])()
    eagerlayout.enable(lambda: None)()
    assert extension.count_listed_as_pending() == 0 and state_of(kept[0]) == "stored"
