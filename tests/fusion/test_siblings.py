"""Values that join another value's kernel, because they read the same inputs."""

import pytest
import torch
import torch.nn.functional as F

import eagerlayout
from eagerlayout.config.limits import LIMITS
from eagerlayout.config.targets import CPU, GPU
from tests.support import CLOSE, EXACT, LOOSE, check, on_every_backend, state_of


def written_rms_norm(x, weight, bias):
    return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)) + bias


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias)


def read(tensor):
    """As a matmul would."""
    return tensor.roll(1)


def backward_of(norm, x, parameters, upstream):
    """The gradients of a norm with a residual around it. The counters cover the backward pass alone."""
    leaves = [each.detach().requires_grad_() for each in (x, *parameters)]
    output = leaves[0] + norm(*leaves)
    read(output)
    eagerlayout.reset_stats()
    return torch.autograd.grad(output, leaves, upstream)


# One program, one group of them, and several groups; odd rows; rows that fill several warps.
@pytest.mark.parametrize("shape", [(2, 48), (3, 100, 64), (2003, 33), (5, 131, 768), (9, 4096)], ids=str)
@pytest.mark.parametrize("norm", [layer_norm, written_rms_norm])
@on_every_backend
def test_a_norms_whole_backward_pass_is_one_kernel(norm, shape, device):
    x, upstream = torch.randn(2, *shape, device=device)
    parameters = torch.randn(2, shape[-1], device=device)
    check(
        lambda: backward_of(norm, x, parameters, upstream),
        expect={"launches": 1, "replays": 0},
        tolerance=LOOSE,
    )


def test_a_norm_between_matmuls_needs_no_kernel_for_its_parameters(device):
    x, upstream = torch.randn(2, 90, 32, device=device)
    parameters, matrix = torch.randn(2, 32, device=device), torch.randn(32, 32, device=device)

    def block(x, weight, bias):
        return layer_norm(x @ matrix, weight, bias) @ matrix

    # The norm, and the residual.
    check(lambda: backward_of(block, x, parameters, upstream), expect={"launches": 2}, tolerance=LOOSE)


def test_replay_gives_the_same(forced):
    x, upstream, parameters = *torch.randn(2, 3, 20, 64), torch.randn(2, 64)
    check(lambda: backward_of(layer_norm, x, parameters, upstream), expect={"replays": 1}, tolerance=CLOSE)


def test_rows_too_long_to_add_up_in_registers(device):
    x, upstream = torch.randn(2, 3, max(GPU.summed_row_elements, CPU.summed_row_elements), device=device)
    parameters = torch.randn(2, x.shape[-1], device=device)
    check(lambda: backward_of(layer_norm, x, parameters, upstream), expect={"launches": 2}, tolerance=LOOSE)


@on_every_backend
def test_sums_of_rows_are_reproducible_and_keep_nans(device):
    x = torch.randn(50000 if device == "cuda" else 1500, 40, device=device)
    x[-1, 3], x[0, 5] = float("nan"), float("inf")

    def once():
        total = (x * 2).sum(0)
        return read(x - x.amin(1, keepdim=True)), total

    check(once, expect={"launches": 1}, tolerance=LOOSE)
    with eagerlayout.enable():
        first, *others = (once()[1] for _ in range(5))
    for other in others:
        torch.testing.assert_close(other, first, equal_nan=True, **EXACT)


@on_every_backend
def test_a_norm_between_permutations(device):
    x, upstream = torch.randn(2, 3, 5, 7, 32, device=device).permute(0, 1, 4, 2, 3)
    parameters = torch.randn(2, 32, device=device)

    def over_channels(x, weight, bias):
        return layer_norm(x.permute(0, 2, 3, 1), weight, bias).permute(0, 3, 1, 2)

    check(
        lambda: backward_of(over_channels, x, parameters, upstream), expect={"launches": 1}, tolerance=CLOSE
    )


def test_a_gradient_that_is_read_with_its_rows_in_another_order(device):
    x = torch.randn(5, 7, 32, device=device)

    def program():
        total = (x * x).sum((0, 1))
        return read((x - x.amax(2, keepdim=True)).transpose(0, 1).contiguous()), total

    check(program, expect={"launches": 1}, tolerance=CLOSE)


@pytest.mark.parametrize("rows", [20, 700])
@on_every_backend
def test_a_bias_gradient_joins_the_activations_backward_kernel(rows, device):
    x, upstream = torch.randn(2, rows, 64, device=device)

    def activation(x, weight, bias):
        return F.gelu(x * weight + bias)

    parameters = torch.randn(2, 64, device=device)
    check(lambda: backward_of(activation, x, parameters, upstream), expect={"launches": 1}, tolerance=CLOSE)


@pytest.mark.parametrize("shape", [(700, 16), (7, 100, 16), (2, 5, 70, 16)], ids=str)
def test_a_linear_layers_bias_gradient_joins_the_kernel_before_it(shape, device):
    layer = torch.nn.Linear(16, 64).to(device)
    x, upstream = torch.randn(shape, device=device), torch.randn(*shape[:-1], 64, device=device)

    def program():
        output = F.gelu(layer(x))
        read(output)
        eagerlayout.reset_stats()
        return torch.autograd.grad(output, list(layer.parameters()), upstream)

    check(program, expect={"launches": 1, "replays": 0}, tolerance=LOOSE)


def test_a_convolutions_bias_gradient_joins_the_kernel_before_it(device):
    layer = torch.nn.Conv2d(8, 16, 3, padding=1).to(device)
    x, upstream = (torch.randn(4, channels, 9, 9, device=device) for channels in (8, 16))
    upstream = upstream.contiguous(memory_format=torch.channels_last)
    with eagerlayout.enable(), eagerlayout.explain() as report:
        got = torch.autograd.grad(F.gelu(layer(x)), layer.bias, upstream)
    torch.testing.assert_close(got, torch.autograd.grad(F.gelu(layer(x)), layer.bias, upstream), **LOOSE)
    assert any("gelu_backward_sum" in entry.detail for entry in report.entries)


def test_a_sibling_that_does_not_fit_leaves_the_others_in(device):
    x = torch.randn(6, GPU.summed_row_elements // 2, device=device)

    def program():
        totals = [(x * factor).sum(0) for factor in (2, 3, 4)]
        return read(x - x.amax(1, keepdim=True)), totals

    check(program, expect={"launches": 2}, tolerance=CLOSE)


def test_a_sum_does_not_join_a_kernel_that_reads_pairs(device):
    x = torch.randn(300, 64, device=device)

    def program():
        rotated = torch.stack([x[:, 1::2] * 2, -x[:, ::2]], -1).view(300, 64) + x
        total = rotated.sum(0)
        return rotated.cumsum(1), total

    check(program, expect={"launches": 2}, tolerance=CLOSE)


def test_a_sum_takes_in_its_cast(device):
    x = torch.randn(600, 64, device=device).bfloat16()
    check(
        lambda: x.sum(0, keepdim=True).view(64).float(),
        expect={"launches": 1},
        tolerance={"rtol": 1e-2, "atol": 0.1},
    )


def test_results_that_share_inputs_are_flushed_together(device):
    x, y, other = torch.randn(3, 40, 64, device=device)
    check(lambda: (x * y, x.relu() - y, (x * y).sum(1)), expect={"launches": 1}, tolerance=CLOSE)
    check(lambda: (x * 2, other * 2), expect={"launches": 2}, tolerance=EXACT)


def test_a_reader_of_the_total_does_not_join_the_kernel_that_adds_it_up(device):
    x = torch.randn(40, 64, device=device)

    def program():
        total = x.sum(0)
        return x * total, (x * total).sum(0), total, x.softmax(1)

    check(program, expect="launches", tolerance=LOOSE)


def test_a_transposed_result_keeps_its_tiles(device):
    x = torch.randn(64, 48, device=device)

    def program():
        total = (x * 2).sum(0)
        return read((x + 1).t().contiguous()), total

    check(program, expect={"launches": 2}, tolerance=CLOSE)


def test_a_sum_waits_only_until_the_next_op_runs(device):
    x, other = torch.randn(2, 40, 64, device=device)
    with eagerlayout.enable():
        total = (x * 2).sum(0)
        assert state_of(total) == "pending"
        read(other + 1)
        assert state_of(total) == "stored"
        total = (x * 2).sum(0)
        for _ in range(LIMITS.waiting_ops):
            other * 2
        assert state_of(total) == "stored"


def test_a_sum_that_was_flushed_does_not_cut_a_later_ones_wait_short(device):
    x = torch.randn(40, 64, device=device)
    check(lambda: x.sum(0).double(), expect={"launches": 1}, tolerance=CLOSE)
    eagerlayout.reset_stats()
    for _ in range(LIMITS.waiting_ops):
        with eagerlayout.enable():
            total = x.sum(0).double()
        assert state_of(total) == "stored"
    assert eagerlayout.stats().launches == LIMITS.waiting_ops


def test_a_waiting_sum_is_of_the_values_from_before_a_write(device):
    original = torch.randn(40, 64, device=device)
    copies = [original.clone() for _ in range(3)]

    def program():
        x = copies.pop()
        total = x.sum(0)
        x.mul_(2)
        return total, x

    check(program, expect="launches", tolerance=CLOSE)
