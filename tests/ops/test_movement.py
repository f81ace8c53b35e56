"""Ops that only rearrange elements become part of the next kernel's addressing."""

import itertools
import re

import pytest
import torch
import torch.nn.functional as F

import eagerlayout
from tests.lazy import expect_state, hidden, pending, pending_on_hidden, plain
from tests.support import CLOSE, EXACT, HALF, assert_same, check, on_every_backend, state_of

# Each takes a tensor of shape (2, 16, 4, 4).
MOVES = {
    "roll": lambda x: x.roll(1, 1),
    "roll of two": lambda x: x.roll((-3, 2), (2, 3)),
    "roll by nothing": lambda x: x.roll(0, -1),
    "flip": lambda x: x.flip(3),
    "flip of three": lambda x: x.flip(0, 1, 2),
    "flip of a padding": lambda x: F.pad(x, (1, 2)).flip(3),
    "padded flip": lambda x: F.pad(x.flip(3), (1, 2)),
    "repeat": lambda x: x.repeat(1, 2, 1, 3),
    "repeat with a new dimension": lambda x: x[0, 0].repeat(3, 2, 1),
    "stack": lambda x: torch.stack([x, x * 2, -x], 2),
    "stack of many": lambda x: torch.stack([x * each for each in range(7)], 1),
    "interleaved": lambda x: torch.stack([-x[..., 1::2], x[..., ::2]], -1),
    "stack of two dtypes": lambda x: torch.stack([(x * 4).int(), x], 1),
    "cat of three dtypes": lambda x: torch.cat([x.half(), x > 0, x[:, :3].bfloat16()], 1),
    "stack of transposes": lambda x: torch.stack([x.transpose(1, 2), x.transpose(1, 2) * 2]),
    "crop": lambda x: F.pad(x * 2, (-1, 0, 0, -2)),
    "upsample": lambda x: F.interpolate(x, scale_factor=2),
    "upsample by size": lambda x: F.interpolate(x, size=(4, 16), mode="nearest-exact"),
    "tril": lambda x: x.tril(-1),
    "triu": lambda x: x.triu(),
    "padding of a merged view": lambda x: F.pad((x * 2).transpose(0, 1).reshape(32, 4, 4), (0, 3)),
    **{
        f"cat of many {dim}": lambda x, dim=dim: torch.cat(
            [x, *(x.narrow(dim, 0, 1) * k for k in range(5)), x], dim
        )
        for dim in range(4)
    },
}


@on_every_backend
@pytest.mark.parametrize("make", [pending, hidden])
@pytest.mark.parametrize("name", MOVES)
def test_move(device, name, make):
    def program():
        moved = expect_state(MOVES[name](make(device)), "pending")
        return moved.relu(), moved.sum(-1), moved.amax(1), moved[1:] * 2, moved

    check(program, expect={"launches": bool, "replays": 0, "restores": 0}, tolerance=EXACT, repeats=1)


@pytest.mark.parametrize(
    "shape", [(2, 3, 4), (2, 1, 4), (2, 3, 1, 2), (1, 1, 2, 3), (2, 2, 1, 3, 2)], ids=str
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_stack_has_eagers_strides_whatever_its_inputs_have(forced, device, shape):
    is_fused = []
    for order in itertools.permutations(range(len(shape))):
        x = torch.empty_permuted(shape, order, device=device).normal_()
        want = [torch.stack([x, x * 2], dim) for dim in range(x.dim() + 1)]
        with eagerlayout.enable():
            got = [torch.stack([x, x * 2], dim) for dim in range(x.dim() + 1)]
            is_fused.append("pending" in map(state_of, got))
        assert_same(got, want, **EXACT)
    # With one channel, some orders suggest channels-last and are left to eager.
    assert any(is_fused) if shape[1] == 1 else all(is_fused)


@on_every_backend
@pytest.mark.parametrize("shape", [(2, 8, 5), (2, 8, 3, 4), (1, 8, 2, 3, 2)], ids=str)
def test_gradient_of_upsampling(device, shape):
    def program():
        x = plain(device, shape).requires_grad_()
        large = F.interpolate(x, scale_factor=2)
        return torch.autograd.grad(large, x, plain(device, large.shape) * 2)

    check(program, expect={"launches": 1}, tolerance=EXACT)


def test_a_dense_block_never_stores_its_concatenation(device):
    def program():
        pieces = [hidden(device) for _ in range(6)]
        norm = torch.nn.BatchNorm2d(96, device=device)
        joined = torch.cat(pieces, 1)
        result = F.conv2d(norm(joined).relu(), plain(device, (16, 96, 1, 1)))
        gradients = torch.autograd.grad(result, list(norm.parameters()), plain(device))
        expect_state(joined, "pending")
        return result, gradients, norm.running_var

    check(program, expect={"replays": 0, "restores": 0}, tolerance={"rtol": 1e-3, "atol": 1e-3})
    with eagerlayout.explain() as report, eagerlayout.enable():
        program()
    assert not [entry for entry in report.entries if entry.op == "aten::cat" and entry.kind == "fallback"]


def test_the_pieces_share_one_launch(device):
    def program():
        pieces = [plain(device) for _ in range(8)]
        return torch.cat([*pieces, pieces[0].clone()], 1).relu()

    check(program, expect={"launches": 1}, tolerance=EXACT)


@pytest.mark.parametrize("transposed", [(), (0,), (1,), (0, 1)], ids=str)
def test_batched_matmul_with_unaligned_rows(device, transposed):
    def program():
        operands = [plain(device, (3, 13, 13)).bfloat16().requires_grad_() for _ in range(2)]
        product = torch.bmm(*(each.mT if i in transposed else each for i, each in enumerate(operands)))
        return expect_state(product, "hidden"), torch.autograd.grad(product, operands, product.sign())

    check(program, expect="launches", tolerance=CLOSE)


def test_an_operand_is_padded_once_for_all_its_products(device):
    x, other = plain(device, (3, 13, 13)).bfloat16(), plain(device, (3, 13, 16)).bfloat16()

    def program():
        shared = x * 2
        products = [torch.bmm(shared.mT, other) for _ in range(3)]
        copies = eagerlayout.stats().launches
        assert copies == eagerlayout.is_enabled()
        # Its value must outlive the padding, and a write must end that.
        before = shared.clone()
        return products, before, torch.bmm(shared.add_(1).mT, other), shared

    check(program, expect="launches", tolerance=HALF)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("join", [torch.cat, torch.stack, torch._foreach_neg, torch._foreach_norm])
def test_an_empty_list_raises_eagers_error_and_no_warning(forced, join):
    with pytest.raises((ValueError, RuntimeError)) as stock:
        join([])
    with eagerlayout.enable(), pytest.raises(stock.type, match=re.escape(str(stock.value))):
        join([])


@on_every_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_patches_stay_channels_last_behind_a_class_token(device, dtype):
    def program():
        patches = pending_on_hidden(device)
        token = plain(device, (2, 1, patches.size(1))).to(dtype)
        tokens = torch.cat([token, patches.flatten(2).transpose(1, 2)], 1)
        return tokens.sum(-1).tolist(), expect_state(patches, "hidden"), tokens

    check(program, expect={"launches": bool, "replays": 0}, tolerance=EXACT, repeats=1)


TWO_READS = {
    "cat": lambda a, b: torch.cat([a, b[::7]]),
    "strided": lambda a, b: a[::7] + b[::7],
    "padded": lambda a, b: F.pad(a, (1, 0)) + F.pad(b, (0, 1)),
    "beside a reduction": lambda a, b: b[::7] + F.pad(a[::7].view(2, 37).amax(-1), (0, 72)),
    "as an index": lambda a, b: b[::7] * 2 + b.gather(0, a[::7].gt(0).long()),
}


@on_every_backend
@pytest.mark.parametrize("make", [pending, hidden, pending_on_hidden])
@pytest.mark.parametrize("name", TWO_READS)
def test_two_views_that_need_different_layouts_of_one_tensor(device, name, make):
    def program():
        x = make(device)
        by_pixel = x.contiguous(memory_format=torch.channels_last).permute(0, 2, 3, 1).flatten()
        return expect_state(TWO_READS[name](by_pixel, x.flatten()), "pending")

    check(program, expect={"launches": bool, "replays": 0}, tolerance=EXACT)
