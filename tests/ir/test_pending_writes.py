"""In-place ops on plain tensors stay pending, and nothing can tell."""

import copy
import gc
import io
import threading
import time
import weakref

import pytest
import torch

import eagerlayout
from tests.lazy import expect_state, is_on, plain
from tests.raw_memory import native_address, read_floats
from tests.support import EXACT, check, on_another_thread, on_every_backend, state_of

SQUARE = (8, 8)
unseen = torch._C._DisableTorchDispatch


def updated(device):
    x = plain(device, SQUARE)
    x.mul_(2).add_(plain(device, SQUARE))
    return expect_state(x, "pending")


def saved_and_loaded(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def without_the_mode(function):
    def run(x):
        with unseen():
            return function(x)

    return run


def assigned_as_data(x):
    other = plain(x.device, SQUARE)
    other.data = x
    return other.clone()


def in_a_block(function):
    def run(x):
        was_on = is_on()
        return on_another_thread(lambda: eagerlayout.enable()(function)(x) if was_on else function(x))

    return run


USES = {
    "fused op": lambda x: x * 3,
    "clone, then another write": lambda x: (x.clone(), x.add_(1)),
    "library call": lambda x: x @ x,
    "view": lambda x: x.T.contiguous(),
    "write through a view": lambda x: x[1].zero_(),
    "data": lambda x: x.data.mul_(2),
    "assigned as data": assigned_as_data,
    "data replaced": lambda x: setattr(x, "data", plain(x.device, SQUARE)),
    "list": lambda x: x.tolist(),
    "deepcopy": copy.deepcopy,
    "checkpoint": saved_and_loaded,
    "address": lambda x: read_floats(x.data_ptr(), 64, x.device),
    "native address": lambda x: read_floats(native_address(x), 64, x.device),
    "uncovered read": without_the_mode(torch.clone),
    "uncovered write": without_the_mode(lambda x: x.add_(1)),
    "uncovered foreach": without_the_mode(lambda x: torch._foreach_add_([x], 1)),
    "uncovered resize": without_the_mode(lambda x: x.resize_(100)[64:].zero_()),
    "transposed in place": lambda x: x.t_().add_(plain(x.device, SQUARE)),
    "another thread": lambda x: on_another_thread(x.clone),
    "another thread's block": in_a_block(lambda x: x.add_(1) * 2),
    "saved for backward": lambda x: torch.autograd.grad(
        (x * (w := torch.ones_like(x).requires_grad_())).sum(), w
    ),
}


@on_every_backend
@pytest.mark.parametrize("use", USES)
def test_every_use_sees_the_write(device, use):
    def program():
        x = updated(device)
        return USES[use](x), x

    check(program, expect="launches", tolerance=EXACT)


def swap(a, b):
    old = a * 1
    a.copy_(b * 1)
    b.copy_(old)


HAZARDS = {
    "earlier reader": lambda a, b: (a * 3, a.add_(b)),
    "reader between writes": lambda a, b: (a.add_(b) * 3, a.mul_(2) + 1, a.neg_()),
    "swap": swap,
    "each reads the other": lambda a, b: (a.add_(b), b.mul_(a), a.sub_(b)),
    "reads itself transposed": lambda a, b: a.add_(a.T * 2),
    "reads itself rolled": lambda a, b: a.add_(a.roll(1, 0)),
    "reads itself flipped": lambda a, b: a.add_((a * 1).flip(1)),
    "reads its own sums": lambda a, b: a.sub_(a.sum(1, keepdim=True)),
    "reads a row of another": lambda a, b: (a.add_(b.amax(1)), b.mul_(2)),
    "the source is overwritten": lambda a, b: (a.add_(b), without_the_mode(torch.zero_)(b)),
    "the same value twice": lambda a, b: (a.copy_(c := a * b), b.copy_(c), c),
    "the same tensor twice": lambda a, b: torch._foreach_add_([a, b], [b, b]) if a.is_cpu else a.add_(a),
    "a long chain": lambda a, b: [a.add_(b) for _ in range(120)][-1],
}


@on_every_backend
@pytest.mark.parametrize("hazard", HAZARDS)
def test_old_values_outlive_the_write(device, hazard):
    def program():
        a, b = plain(device, SQUARE), plain(device, SQUARE)
        return HAZARDS[hazard](a, b), a, b

    check(program, expect="launches", tolerance=EXACT)


@pytest.mark.parametrize("hazard", HAZARDS)
def test_the_same_while_kernels_compile(forced, hazard):
    def program():
        a, b = plain("cpu", SQUARE), plain("cpu", SQUARE)
        return HAZARDS[hazard](a, b), a, b

    check(program, expect="replays", tolerance=EXACT)


@pytest.mark.parametrize(
    "alias", [torch.Tensor.detach, torch.Tensor.untyped_storage, torch._lazy_clone, torch.Tensor.data_ptr]
)
def test_a_tensor_with_an_alias_is_written_at_once(device, alias):
    def program():
        x = plain(device, SQUARE)
        kept = alias(x)
        x.add_(plain(device, SQUARE) * 2)
        return expect_state(x, "plain"), kept if isinstance(kept, torch.Tensor) else None

    check(program, expect="launches", tolerance=EXACT)


def test_many_tensors_share_a_launch(device):
    def program():
        tensors = [plain(device, (8 * size,)) for size in range(1, 301)]
        for each in tensors:
            each.mul_(3).add_(1)
        return tensors

    # A table has 256 rows.
    check(program, expect={"launches": 2}, tolerance=EXACT, repeats=1)


def test_counters_wait_while_other_work_runs(device):
    def program():
        counters = [plain(device, ()) for _ in range(5)]
        for counter in counters:
            counter.add_(1)
            plain(device, SQUARE) @ plain(device, SQUARE)
        return [expect_state(counter, "pending") for counter in counters]

    check(program, expect={"launches": 1}, tolerance=EXACT)


def test_a_cached_weight_is_not_used_after_its_write(device):
    def program():
        layer, x, outputs = torch.nn.Conv2d(8, 8, 1, device=device), plain(device, (2, 8, 4, 4)), []
        with unseen():
            layer.weight.data, layer.bias.data = plain(device, (8, 8, 1, 1)), plain(device, (8,))
        with torch.no_grad(), torch.autocast(device, torch.bfloat16, cache_enabled=False):
            for _ in range(4):
                outputs += [layer(x).relu(), layer(x).relu()]
                layer.weight.neg_()
        return outputs

    check(program, expect="launches", tolerance=EXACT)


def test_state_made_in_the_block_becomes_plain(device):
    with eagerlayout.enable():
        weight = (plain(device, SQUARE) * 2).requires_grad_()
        optimizer = torch.optim.SGD([weight], 0.1, 0.9, foreach=True)
        for _ in range(3):
            optimizer.zero_grad()
            weight.square().sum().backward()
            optimizer.step()
    assert state_of(weight) == state_of(optimizer.state[weight]["momentum_buffer"]) == "plain"


def test_a_write_keeps_no_memory_once_it_is_performed(device):
    with eagerlayout.enable():
        x, source = plain(device, SQUARE), plain(device, SQUARE)
        references = [
            torch.multiprocessing.reductions.StorageWeakRef(each.untyped_storage()) for each in (x, source)
        ]
        expect_state(x.add_(source), "pending")
        del x, source
    gc.collect()
    assert all(each.expired() for each in references)


def write_that_a_broadcast_reads(device):
    c, a, b = plain(device, (8,)), plain(device, (4, 8)), plain(device, (8,))
    return c.mul_(2), a.mul_(3), b.mul_(2), a.add_(b)


def buffer_that_a_later_launch_could_reuse(device):
    first, second = (plain(device, SQUARE) @ plain(device, SQUARE) * 2 for _ in range(2))
    return torch.cat([first, second + 1, second, *(plain(device, SQUARE) for _ in range(70))])


@pytest.mark.parametrize("program", [write_that_a_broadcast_reads, buffer_that_a_later_launch_could_reuse])
def test_launches_that_are_made_together_do_not_overwrite_what_others_read(device, program):
    check(lambda: program(device), expect="launches", tolerance=EXACT)


def test_a_finalizer_finds_every_earlier_write_done(device):
    def program():
        a, source, b, seen = plain(device, (64,)), plain(device, (64,)), plain(device, (128,)), []
        weakref.finalize(source.untyped_storage(), lambda: seen.append(b.add_(100).tolist()))
        a.add_(source)
        expect_state(b.add_(10), "pending")
        del source
        a.tolist()
        return a, b, seen

    check(program, expect="launches", tolerance=EXACT)


@pytest.mark.parametrize("device", ["cpp"], indirect=True)
def test_an_accumulator_does_not_keep_its_terms_alive(device):
    total = plain(device, (1 << 22,))
    with eagerlayout.enable():
        for _ in range(40):
            total.add_(torch.rand(1 << 22))
        assert eagerlayout.stats().launches >= 4


@pytest.mark.parametrize("device", ["cpp"], indirect=True)
def test_two_threads_read_a_value_of_a_pending_write_while_a_third_computes(device):
    large = plain(device, (1 << 24,))
    compute = eagerlayout.enable(lambda: large.sin().exp().cos().tanh().numpy())
    compute()
    with eagerlayout.enable():
        for _ in range(6):
            x = plain(device, (1 << 16,))
            want = 2 * (x.tolist()[0] + 1)
            y = expect_state(x.add_(1), "pending") * 2
            threads = [threading.Thread(target=compute), threading.Thread(target=y.tolist)]
            for thread in threads:
                thread.start()
                time.sleep(0.02)
            assert y.tolist()[0] == want
            for thread in threads:
                thread.join()
