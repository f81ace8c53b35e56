"""How many kernels a program becomes, and what they leave stored."""

import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef

import eagerlayout
from eagerlayout.config.limits import LIMITS
from eagerlayout.config.targets import GPU
from eagerlayout.runtime import process
from tests.lazy import expect_state, plain
from tests.support import CLOSE, EXACT, HALF, check, on_every_backend, state_of


def gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.79788456 * (x + 0.044715 * x**3)))


def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


ONE_KERNEL = {
    "chain": lambda x: gelu(x),
    "in place": lambda x: (x * 2).add_(1).relu_().mul_(x),
    "broadcast": lambda x: (x + x[0, 0]) * x[:, :1, :, :1],
    "transposed operand": lambda x: x * 2 + x.transpose(2, 3),
    "view of a pending value": lambda x: (x + 1).permute(0, 2, 3, 1).reshape(2, -1, 4) * 2,
    "reshape across a permutation": lambda x: (
        (x.transpose(1, 2) + 1).contiguous().view(2, 8, 4, 128)[:, 1:, :, ::2] * 2
    ),
    "channel shuffle": lambda x: (x + 1).view(2, 2, 2, 32, 32).transpose(1, 2).reshape(2, 4, 32, 32) * 2,
    "gated": lambda x: F.silu((x * 2).chunk(2, -1)[0]) * (x * 2).chunk(2, -1)[1],
    "rotary": lambda x: x * x[0, 0].cos() + rotate_half(x * 1) * x[0, 0].sin(),
    "uneven cat": lambda x: torch.cat([x[:, :1] + 1, x * 2, x[:, 1:].abs()], 1)[:, 1:] - 1,
    "pad": lambda x: F.pad(x + 1, (1, 2, 0, 3), value=-1.0) * 2,
    "unaligned": lambda x: x.view(-1)[3:-2] * 2 + x.view(-1)[5:],
    "windows": lambda x: (x * 2).unfold(3, 3, 2) + 1,
    "softmax by hand": lambda x: (e := (x - x.amax(-1, keepdim=True)).exp()) / e.sum(-1, keepdim=True),
    "rms norm by hand": lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * x[0, 0, 0],
    "layer norm between casts": lambda x: F.layer_norm(x.double() + x, (32,)).float(),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
@on_every_backend
def test_one_kernel(name, device):
    x = torch.randn(2, 4, 32, 32, device=device)
    check(
        lambda: ONE_KERNEL[name](x), expect={"launches": 1, "replays": 0, "python_calls": 0}, tolerance=CLOSE
    )


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_replay_gives_the_same(name, forced):
    x = torch.randn(2, 4, 32, 32)
    check(lambda: ONE_KERNEL[name](x), expect={"launches": 0, "replays": 1}, tolerance=CLOSE)


def test_saved_values_are_recomputed_in_the_backward_kernel(device):
    x, upstream = torch.randn(2, 64, 64, device=device)

    def program():
        leaf = x.detach().requires_grad_()
        return torch.autograd.grad(gelu(leaf), leaf, upstream)

    check(program, expect={"launches": 1}, tolerance=CLOSE)


def test_a_flush_stores_no_value_that_only_other_pending_ones_read(device):
    x, upstream = torch.randn(2, 64, 64, device=device)
    with eagerlayout.explain() as report, eagerlayout.enable():
        output = gelu(x.requires_grad_())
        kept = output, torch.autograd.grad(output, x, upstream)
    assert sum(entry.bytes for entry in report.entries if entry.kind == "fusion") == len(kept) * x.nbytes


def test_a_value_that_stays_pending_keeps_its_reductions(device):
    x = torch.randn(40, 64, device=device)
    with eagerlayout.enable():
        saved = x.softmax(1)
        (saved * 2).roll(1)
        assert state_of(saved) == "pending"
        with eagerlayout.explain() as report:
            saved.roll(1)
    assert list(report.kernels) == ["fused_sub_exp_reciprocal_mul"]
    torch.testing.assert_close(saved, x.softmax(1))


@on_every_backend
def test_rotary_backward_is_one_kernel(device):
    x, upstream, angle = torch.randn(3, 4, 8, 32, device=device)

    def program():
        leaf = x.detach().requires_grad_()
        first, second = leaf[..., :16], leaf[..., 16:]
        return torch.autograd.grad(leaf * angle + torch.cat((-second, first), -1) * angle, leaf, upstream)

    check(program, expect={"launches": 1}, tolerance=EXACT)


def test_a_live_value_is_stored_only_if_its_inputs_outweigh_it(device):
    a, b = torch.randn(2, 64, 64, device=device)
    with eagerlayout.enable():
        cheap = a * 2
        dear = cheap + b
        torch.mm(dear.sin(), a)
        assert (state_of(cheap), state_of(dear)) == ("pending", "stored")
        assert eagerlayout.stats().launches == 1


@pytest.mark.parametrize(("dtype", "stored_by"), [(torch.float32, 3), (torch.bfloat16, 5)])
def test_a_value_larger_than_its_inputs_is_recomputed_for_longer(dtype, stored_by, device):
    x = torch.randn(64, 64, device=device, dtype=dtype)
    kernels = []

    def program():
        normal = F.layer_norm(x.float(), (64,))
        results, states = [], []
        for shift in range(1, 7):
            results.append((normal + shift).roll(1))
            states.append(state_of(normal))
        if "stored" in states:
            kernels.append(states.index("stored") + 1)
        return results

    check(program, expect={"launches": 6}, tolerance=CLOSE, repeats=2)
    assert kernels == [stored_by, stored_by]


def test_a_broadcast_value_that_many_kernels_read_is_stored(device):
    x, angle = torch.randn(8, 32, 32, device=device), torch.randn(32, 32, device=device)
    states = []

    def program():
        cosine = angle.cos()
        results = [(x * cosine).roll(1) for _ in range(5)]
        states.append(state_of(cosine))
        return results

    check(program, expect={"launches": 6}, tolerance=CLOSE, repeats=1)
    assert states == ["plain", "stored"]


def test_a_reduction_that_was_read_in_parts_still_fuses(device):
    x, weight = torch.randn(1024, 2, 4, device=device), torch.randn(2, 4, device=device)

    def program():
        sums = (x * weight).view(1024, 8).sum(-1) * 2
        return (sums[:8] + 1).roll(1), (sums[8:16] + 1).roll(1), sums.roll(1)

    check(program, expect={"launches": bool, "replays": 0}, tolerance=CLOSE)


def test_only_the_latest_stored_value_keeps_its_cast(device):
    x, y, z = (plain(device, (64, 64)) for _ in range(3))
    with eagerlayout.enable():
        sums = [x + y, y + z]
        for each in sums:
            each.bfloat16().cumsum(0)
        assert [state_of(each) for each in sums] == ["stored"] * 2
        assert [state_of(each.bfloat16()) for each in sums] == ["pending", "stored"]
        sums[1].add_(1)
        changed = sums[1].bfloat16()
    assert changed.equal((y + z + 1).bfloat16())


def test_a_cast_that_became_a_plain_tensor_is_not_kept(device):
    x, y = (plain(device, (64, 64)) for _ in range(2))
    target = torch.empty(64, 64, dtype=torch.bfloat16, device=device)
    storage = StorageWeakRef(target.untyped_storage())
    with eagerlayout.enable():
        total = x + y
        expect_state(target.copy_(total), "pending")
    assert target.equal((x + y).bfloat16())
    del target
    with eagerlayout.enable():
        assert state_of(total.bfloat16()) == "pending"
    torch.get_device_module(device).synchronize()
    assert storage.expired()


def test_a_stored_cast_goes_once_a_kernel_reads_its_source(device):
    x, weight = plain(device, (64, 64)), plain(device, (64, 64)).bfloat16()
    with eagerlayout.enable():
        stream = x + 1
        product = stream.bfloat16() @ weight
        assert state_of(stream.bfloat16()) == "stored"
        total = stream + product
        total.data_ptr()
        assert state_of(stream.bfloat16()) == "pending"
    assert total.equal(x + 1 + (x + 1).bfloat16() @ weight)


def test_a_gather_reads_through_a_widening_cast(device):
    table = plain(device, (8, 64)).bfloat16()
    check(lambda: table.float().flip(0), expect={"launches": 1}, tolerance=EXACT)


def test_a_repeated_cast_is_stored_once(device):
    x, weight = torch.randn(64, 64, device=device), torch.randn(64, 64, device=device).bfloat16()

    def program():
        normal = F.layer_norm(x, (64,))
        products = [normal.bfloat16() @ weight for _ in range(3)]
        return products

    check(program, expect={"launches": 1}, tolerance={"rtol": 3e-2, "atol": 0.2})


@on_every_backend
def test_a_write_to_a_plain_tensor_takes_its_producers_along(device):
    x = torch.randn(64, 64, device=device)

    def program():
        target = plain(device, (3, 64, 64))
        target[1].add_(gelu(x))
        target[2].t().copy_(x * 2)
        return target

    check(program, expect={"launches": 2}, tolerance=CLOSE)


@on_every_backend
def test_long_and_wide_graphs_are_cut(device):
    terms = list(torch.randint(-9, 9, (3 * LIMITS.kernel_operands, 64), device=device))

    def tree(parts):
        return parts[0] * 3 if len(parts) == 1 else tree(parts[::2]) - tree(parts[1::2])

    def program():
        chain = terms[0]
        for step in range(4 * LIMITS.chain_depth):
            chain = chain * 3 + step
        return chain, tree(terms), sum(terms)

    check(program, expect={"launches": lambda count: 4 <= count <= 40, "replays": 0}, tolerance=EXACT)


def test_a_pending_slice_does_not_retain_its_base_for_long(device):
    with eagerlayout.enable():
        corner = torch.randn(LIMITS.retained_bytes // 2, device=device)[:8] * 2
        counter = torch.zeros(8, device=device)
        for _ in range(2 * LIMITS.sweep_ops):
            counter + 1
        assert state_of(corner) == "stored"


def test_new_sizes_and_scalars_need_no_new_kernel(device):
    conv, norm = torch.nn.Conv2d(8, 16, 3).to(device), torch.nn.BatchNorm2d(16).to(device)

    def step(batch, height, width, rate):
        x = torch.randn(batch, height, width, 8, device=device).permute(0, 3, 1, 2)
        loss = (norm(conv(x)).relu() * rate).mean((0, 2, 3)).sum()
        torch.autograd.grad(loss, [conv.weight, norm.weight])

    with eagerlayout.enable():
        step(3, 17, 19, 0.1)
        eagerlayout.reset_stats()
        for batch, height, width in [(2, 21, 16), (4, 16, 18), (3, 18, 18), (2, 25, 17)]:
            step(batch, height, width, 1 / height)
    stats = eagerlayout.stats()
    assert stats.launches > 0 and (stats.plans_built, stats.python_calls) == (0, 0)


def test_a_remembered_launch_takes_new_addresses_and_scalars(device):
    """The same shapes each time, at offsets of every alignment."""
    source = torch.randn(2, 4200, device=device)

    def program():
        target, results = plain(device, (4200,)), []
        for offset in (0, 8, 1, 16, 2, 3, 1):
            a, b = source[:, offset : offset + 4096]
            results.append((a * offset + b).roll(1))
            results.append((a * offset + a).roll(1))
            results.append((source * 2)[1, offset : offset + 4096].neg().roll(1))
            target[offset : offset + 4096].add_(a * 0.5)
        return results, target

    check(program, expect={"launches": 28, "plans_built": 0}, tolerance=EXACT)


def test_a_remembered_launch_follows_what_is_alive(device):
    a, b = torch.randn(2, 64, 64, device=device)
    with eagerlayout.enable():
        for _ in range(2):
            torch.mm((a + b).sin(), a)
            kept = a + b
            torch.mm(kept.sin(), a)
            assert state_of(kept) == "stored"


def test_a_value_cut_into_many_slices_is_computed_once(device):
    a, b = torch.randn(2, 12, 64, device=device)
    states = []

    def program():
        whole = a * b
        total = sum(row * 2 for row in whole)
        states.append(state_of(whole))
        return total

    check(program, expect={"launches": 2}, tolerance=EXACT)
    assert states == ["plain", "stored", "stored"]


def test_data_dependent_sizes_share_a_kernel(device):
    x, y = torch.randn(2, 1001, device=device)

    def program():
        results = []
        for count in (101, 333, 997):
            mask = masks[count]
            # In a process that has used a side stream, each of these would flush what is pending.
            masked, indexed = x[mask], y.masked_select(mask)
            results.append((masked * 2 + indexed).roll(1))
        return results

    masks = {count: torch.randperm(1001, device=device) < count for count in (101, 333, 997)}
    with eagerlayout.enable():
        program()
    assert eagerlayout.stats().plans_built <= 1
    check(program, expect={"launches": 3, "plans_built": 0}, tolerance=EXACT)


def test_a_value_is_the_same_stored_or_recomputed(device):
    x = torch.randn(64, 64, device=device).bfloat16()

    def program():
        stored = gelu(x).roll(1).roll(-1)
        return (gelu(x) - stored).abs().max()

    check(program, expect="launches", tolerance=HALF | {"atol": 0})


@pytest.mark.gpu
def test_more_than_two_to_the_31_elements(forced):
    x = torch.ones(2**15 + 1, 2**16, dtype=torch.int8, device="cuda")
    x[-1, -3:] = 5
    column = torch.arange(x.size(0), device="cuda").to(torch.int8)[:, None]
    want = (x * 2 + column).roll(1)[:2].clone(), int(x[-1].sum()) + 2**31
    with eagerlayout.enable():
        got = (x * 2 + column).roll(1)[:2].clone(), int(x.sum())
    assert torch.equal(got[0], want[0]) and got[1] == want[1]
    assert eagerlayout.stats().launches >= 2


def test_batch_norm_backward_recomputes_the_relu_mask(device):
    conv, norm = torch.nn.Conv2d(8, 8, 1, bias=False).to(device), torch.nn.BatchNorm2d(8).to(device)
    x = torch.randn(4, 8, 6, 6, device=device)

    def program():
        return torch.autograd.grad(conv(norm(conv(x)).relu_()).square().sum(), [conv.weight, norm.weight])

    with eagerlayout.explain() as report:
        check(program, expect="launches", tolerance=CLOSE)
    assert any("relu_threshold_backward" in name for name in report.kernels)


@pytest.mark.parametrize("bias", [False, True])
def test_an_unaligned_matmul_gets_padded_rows(bias, device):
    layer = torch.nn.Linear(16, 21, bias=bias, device=device)
    x, target = torch.randn(2, 6, 16, device=device), torch.randint(21, (12,), device=device)
    states = []

    def program():
        leaf = x.detach().requires_grad_()
        with torch.autocast(device, torch.bfloat16):
            logits = layer(leaf)
        states.append(state_of(logits))
        loss = F.cross_entropy(logits.float().view(12, 21), target)
        return logits, torch.autograd.grad(loss, [leaf, *layer.parameters()])

    check(program, expect={"launches": bool, "restores": 0}, tolerance=HALF)
    assert states == ["plain", "hidden", "hidden"]


@pytest.mark.parametrize("sizes", [(19, 21, 16), (17, 24, 19), (19, 21, 23), (5, 3, 7)], ids=str)
@pytest.mark.parametrize("transposed", ["", "left", "right", "left right"])
def test_odd_ends_of_a_matmul_are_multiplied_apart(sizes, transposed, device):
    rows, depth, columns = sizes

    def matrix(name, *shape):
        values = torch.randint(-2, 3, shape, device=device).bfloat16()
        return values.t().contiguous().t() if name in transposed else values

    left, right, bias = matrix("left", rows, depth), matrix("right", depth, columns), matrix("bias", columns)
    states = []

    def program():
        products = (left * 2) @ right, torch.addmm(bias, left, right, beta=2, alpha=-1)
        states.append(state_of(products[0]))
        return products

    check(program, expect="launches", tolerance=EXACT, repeats=1)
    assert states[1] == ("hidden" if columns % 8 else "stored")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_odd_end_of_a_matmuls_sum_is_not_rounded_on_its_own(dtype, device):
    left, right = (
        torch.zeros(16, 9, device=device, dtype=dtype),
        torch.zeros(9, 16, device=device, dtype=dtype),
    )
    left[:, 0], left[:, 8], right[0], right[8] = 302, 302, -300, 302
    check(lambda: left @ right, expect="launches", tolerance=EXACT)


@pytest.mark.parametrize("padding", [(0, 7), (3, 4), (0, 2)], ids=str)
@pytest.mark.parametrize("length", [9, 49, 8201])
@pytest.mark.parametrize("function", [torch.softmax, lambda x, dim: x - x.amin(dim, keepdim=True)])
def test_a_reduction_runs_under_the_padding_of_its_rows(device, function, length, padding):
    # What follows each row in memory must not count.
    rows = torch.full((3, 2, length // 8 * 8 + 8), float("nan"), device=device)[..., :length].normal_()
    check(lambda: F.pad(function(rows * 2, -1), padding), expect={"launches": 1}, tolerance=CLOSE)


@on_every_backend
def test_reductions_that_must_be_stored_first_share_a_kernel(device):
    x = torch.randn(6, 10, 40, device=device)
    check(lambda: F.layer_norm(x, [40]).roll(3, 1), expect={"launches": 2}, tolerance=CLOSE)


@pytest.mark.parametrize("length", [25, 1001])
def test_long_rows_of_odd_length_are_read_in_tiles(device, length):
    x = torch.randn(GPU.odd_row_elements // length + 1, length + 7, device=device)[:, :length]
    # No other test makes a kernel of this name.
    check(lambda: x.trunc().neg().ceil(), expect={"launches": 1}, tolerance=EXACT)
    sources = process.start().kernels.sources["fused_trunc_neg_ceil"]
    assert sources and all("r_chunk" in source for source in sources.values())


@pytest.mark.parametrize(
    "start", [lambda x: x.sum(0), lambda x: x.T.contiguous() + x.T], ids=["sum", "tiles"]
)
def test_a_chain_that_reads_each_value_thrice_is_written_in_linear_time(device, start):
    x = torch.rand(600, 16, device=device) * 1e-6

    def program():
        value = start(x * 2)
        for _ in range(24):
            value = torch.addcmul(value, value, value, value=-1)
        return value

    check(program, expect={"launches": bool, "replays": 0}, tolerance=CLOSE)
