"""What is handed to cuDNN's epilogues, with stand-ins for them on the CPU."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from eagerlayout.ops.conv import plan
from tests.networks import conv, eval_norm, images
from tests.support import CLOSE, check

# Strategies are remembered for each set of switches, so these tests have a set of their own.
OWN_SWITCHES = {"skip": "digamma"}


@pytest.fixture
def install(forced, aten_library, monkeypatch):
    """Takes the backend's ReLU, and returns a list of the calls that reach it, trials aside."""
    lower, calls = plan.lower, []
    epilogues = {"has_cudnn_epilogue": True, "prepacks": False}
    monkeypatch.setattr(plan, "lower", lambda *args: dataclasses.replace(lower(*args), **epilogues))

    def install(relu):
        def add_relu(x, weight, residual, alpha, bias, *geometry):
            if not bias.isnan().all():
                calls.append("relu" if residual is None else "add_relu")
            y = F.conv2d(x, weight, bias, *geometry)
            return relu(y if residual is None else y + alpha * residual)

        aten_library.impl("cudnn_convolution_add_relu", add_relu, "CPU")
        aten_library.impl("cudnn_convolution_relu", lambda x, w, *rest: add_relu(x, w, None, 1, *rest), "CPU")
        return calls

    return install


def residual_block(size):
    first, second = (torch.nn.Sequential(conv("cpu"), eval_norm("cpu")) for _ in range(2))
    x = images("cpu", size=size)
    x[0, 0, 0, 0] = float("nan")
    return lambda: F.relu6(first((second(first(x).relu()) + x).relu()))


@torch.no_grad()
def test_relu_and_residual_go_to_the_backend(install):
    calls = install(torch.relu)
    check(residual_block(9), expect={"folds": 3, "hidden_convs": 3}, tolerance=CLOSE, **OWN_SWITCHES)
    assert calls == ["relu", "add_relu"] * 2


@torch.no_grad()
def test_a_backend_that_loses_nan_gets_nothing(install):
    calls = install(lambda y: y.where(y > 0, 0))
    # Verdicts are remembered by size.
    check(residual_block(10), expect={"folds": 3, "hidden_convs": 3}, tolerance=CLOSE, **OWN_SWITCHES)
    assert calls == []
