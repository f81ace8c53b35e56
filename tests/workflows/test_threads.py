"""Several threads, each in a block of its own."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import eagerlayout
from tests.lazy import hidden, pending, same_as_eager
from tests.networks import classifier, conv_and_norm, images
from tests.support import CLOSE, assert_same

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
