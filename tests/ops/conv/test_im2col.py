"""Stems, which run with each window's row laid along the channels."""

import pytest
import torch
from torch import nn

import eagerlayout
from tests.support import HALF, check

STEMS = {
    "7x7": {"kernel_size": 7, "stride": 2, "padding": 3},
    "patches": {"kernel_size": 8, "stride": 8},
    "uneven": {"kernel_size": (3, 11), "stride": (1, 4), "padding": (0, 2)},
    "one window": {"kernel_size": (2, 29), "stride": 3},
    "one wide": {"kernel_size": (25, 1), "padding": (1, 1)},
}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def check_im2col(program, **expect):
    with eagerlayout.explain() as report:
        check(program, expect={"hidden_convs": 1, "replays": 0, **expect}, tolerance=HALF)
    assert any("unfolded" in entry.detail for entry in report.entries if entry.kind == "convolution")


@pytest.mark.parametrize("name", STEMS)
@pytest.mark.parametrize("channels", [2, 3])
def test_gives_eagers_result(name, channels, device):
    stem = nn.Conv2d(channels, 16, **STEMS[name]).to(device, torch.bfloat16)
    x = torch.randn(2, channels, 27, 30, device=device)
    check_im2col(lambda: stem(x.bfloat16()))


TRAINED = {
    "7x7": (lambda: nn.Conv2d(3, 16, **STEMS["7x7"]), (2, 3, 27, 30)),
    "uneven": (lambda: nn.Conv2d(2, 8, **STEMS["uneven"], bias=False), (2, 2, 9, 30)),
    "sound": (lambda: nn.Conv1d(1, 16, 10, 5, padding=2), (3, 1, 203)),
    "volume": (lambda: nn.Conv3d(1, 8, 3, padding=1), (2, 1, 5, 6, 7)),
}


@pytest.mark.parametrize("name", TRAINED)
@pytest.mark.parametrize("of_input", [False, True])
def test_gives_eagers_gradients(name, of_input, device, without_onednn):
    make, shape = TRAINED[name]
    stem = make().to(device, torch.bfloat16)
    x = torch.randn(shape, device=device).bfloat16().requires_grad_(of_input)

    @torch.enable_grad()
    def program():
        y = stem(x)
        upstream = torch.randn(y.shape).to(y) / y[:, 0].numel() ** 0.5
        return y, torch.autograd.grad(y, [*stem.parameters(), *([x] if of_input else [])], upstream)

    check_im2col(program, hidden_convs=2)


def test_folds_a_norm_and_takes_its_input_in_one_kernel(device):
    model = nn.Sequential(nn.Conv2d(3, 16, **STEMS["7x7"]), nn.BatchNorm2d(16), nn.ReLU()).to(device).eval()
    x = torch.randn(2, 3, 32, 32, device=device)

    def program():
        with torch.autocast(device, torch.bfloat16):
            return model(x)

    # The image, the weight, the bias, the norm's scale and the convolution.
    check_im2col(program, folds=1, launches=lambda count: count <= 5)


def test_a_nan_reaches_only_the_windows_that_hold_it(device):
    stem = nn.Conv2d(3, 16, **STEMS["7x7"]).to(device, torch.bfloat16)
    x = torch.randn(1, 3, 32, 32, device=device).bfloat16()
    x[0, 1, 16, 16] = float("nan")
    assert stem(x)[0, 0].isnan().sum() == 9
    check_im2col(lambda: stem(x))
