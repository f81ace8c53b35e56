import itertools

import pytest
import torch
import torch.nn.functional as F

import eagerlayout
from tests.support import CLOSE, EXACT, HALF, check, on_every_backend

WINDOWS = [(3, 2, 1), (2, 2, 0), (3, 1, 1), (3, 2, 0), (2, 3, 1), ((1, 3), (2, 1), (0, 1))]


@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("ceil_mode", [False, True])
def test_max_pool_picks_eagers_winner(window, memory_format, ceil_mode, device):
    x = torch.randint(-3, 4, (2, 8, 12, 18), device=device).float().contiguous(memory_format=memory_format)
    x[0, 0, 4:6, 5], x[1, 2, 3, 3] = float("nan"), float("inf")

    def program():
        leaf = x.detach().requires_grad_()
        y, indices = F.max_pool2d(leaf * 2, *window, ceil_mode=ceil_mode, return_indices=True)
        (grad,) = torch.autograd.grad(y, leaf, (y.detach() > 0) + 1.0)
        return y, indices, grad, F.max_pool2d(x.abs(), *window, ceil_mode=ceil_mode)

    stats = check(program, expect={"replays": 0, "restores": 0}, tolerance=EXACT, repeats=1)
    assert stats.fused_ops > 20


@pytest.mark.parametrize("window", [(2, 2, 0), (3, 2, 1)], ids=str)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@on_every_backend
def test_max_pool_without_grad_keeps_the_first_of_tied_zeros(window, memory_format, dtype, device):
    x = torch.randn(2, 8, 12, 18, device=device).to(dtype, memory_format=memory_format)
    check(
        lambda: F.max_pool2d(x * 0, *window).signbit(),
        expect={"launches": 1, "replays": 0, "fused_ops": lambda count: count > 4},
        repeats=1,
    )


@pytest.mark.parametrize("width", [6, 7])
def test_average_pool_in_ceil_mode_fuses_if_its_windows_fit(device, width):
    x = torch.randn(2, 8, 4, width, device=device, requires_grad=True)

    def program():
        y = F.avg_pool2d(x, 2, ceil_mode=True, count_include_pad=False)
        return y, torch.autograd.grad(y, x, y.detach())

    check(program, expect={"launches": lambda count: bool(count) == (width == 6)}, tolerance=CLOSE)


@pytest.mark.parametrize(("kernel", "padding"), [(1, 0), (2, 0), (2, 1), (3, 0), (3, 1)])
def test_max_pool_in_ceil_mode_has_eagers_last_window(forced, kernel, padding):
    for stride, size in itertools.product(range(1, 5), range(3, 9)):
        x = torch.randn(1, 2, size, size + 1)
        pool = torch.nn.MaxPool2d(kernel, stride, padding, return_indices=True, ceil_mode=True)
        check(lambda pool=pool, x=x: pool(x), expect="replays", tolerance=EXACT, repeats=1)


@pytest.mark.parametrize("window", [2, (3, 2)], ids=str)
@on_every_backend
def test_average_pool(window, device):
    x = torch.randn(2, 8, 12, 18, device=device)

    def program():
        leaf = x.detach().requires_grad_()
        y = F.avg_pool2d(leaf * 2, window)
        return y, torch.autograd.grad(y, leaf, y.detach())

    check(program, expect={"launches": lambda count: 1 <= count <= 2}, tolerance=CLOSE)


def pools_left_to_eager(report):
    return [entry.op for entry in report.entries if entry.kind == "fallback" and "pool" in entry.op]


@pytest.mark.parametrize("window", [(4, 4, 0), (4, 2, 1), ((3, 5), (3, 2), (0, 2))], ids=str)
@on_every_backend
def test_max_pool_of_up_to_sixteen_taps(window, device):
    x = torch.randint(-9, 10, (2, 8, 12, 16), device=device).float()
    x[0, 0, 4:6, 5], x[1, 2, 3, 3] = float("nan"), float("inf")

    def program():
        leaf = x.detach().requires_grad_()
        y, indices = F.max_pool2d(leaf * 2, *window, return_indices=True)
        return y, indices, torch.autograd.grad(y, leaf, (y.detach() > 0) + 1.0)

    with eagerlayout.explain() as report:
        check(program, expect={"launches": bool, "replays": 0}, tolerance=EXACT, repeats=1)
    assert pools_left_to_eager(report) == []


@pytest.mark.parametrize("window", [4, (6, 8), (12, 16), (5, 16)], ids=str)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@on_every_backend
def test_average_pool_of_large_windows(window, memory_format, dtype, device):
    """Beyond sixteen taps it is a reduction, unless the windows leave pixels over."""
    x = torch.randn(2, 8, 12, 16, device=device).to(dtype, memory_format=memory_format)

    def program():
        leaf = x.detach().requires_grad_()
        y = F.avg_pool2d(leaf * 2, window)
        return y, torch.autograd.grad(y, leaf, y.detach())

    tolerance = CLOSE if dtype == torch.float32 else HALF
    with eagerlayout.explain() as report:
        check(program, expect={"launches": bool, "replays": 0}, tolerance=tolerance, repeats=1)
    assert bool(pools_left_to_eager(report)) == (window == (5, 16))


@pytest.mark.parametrize(
    "window", [(3, 1, 1), (3, 2, 1), (2, 2, 1), (2, 3, 1), ((1, 3), (2, 1), (0, 1))], ids=str
)
@pytest.mark.parametrize("count_include_pad", [True, False])
@pytest.mark.parametrize("fusion", [True, False])
def test_padded_average_pool_of_a_hidden_image(window, count_include_pad, fusion, device):
    """ATen's channels-last GPU kernel gives wrong gradients here."""
    x, weight = torch.randn(2, 8, 12, 18, device=device), torch.randn(8, 8, 1, 1, device=device)

    def program():
        leaf = x.detach().requires_grad_()
        y = F.avg_pool2d(F.conv2d(leaf, weight), *window, count_include_pad=count_include_pad)
        return y, torch.autograd.grad(y, leaf, y.detach())

    expect = {"restores": 0, "fused_ops": lambda count: count > 8} if fusion else {}
    check(program, expect={"hidden_convs": 2, **expect}, tolerance=CLOSE, repeats=1, fusion=fusion)


@pytest.mark.parametrize("channels", [1, 3, 5])
@pytest.mark.parametrize("fusion", [True, False])
def test_float64_max_pool_of_a_hidden_image(channels, fusion, device):
    """ATen's channels-last GPU kernel faults on some odd sizes."""
    x, weight = torch.randn(1, 3, 5, 5, device=device), torch.randn(channels, 3, 1, 1, device=device)
    check(
        lambda: [F.max_pool2d(F.conv2d(x, weight).double(), size, ceil_mode=True) for size in (2, 5)],
        expect={"hidden_convs": 2},
        tolerance=CLOSE,
        fusion=fusion,
    )
