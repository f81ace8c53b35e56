"""Having a dispatch mode on changes nothing that torch does above or below it."""

import gc
import os
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F

import eagerlayout
from tests.lazy import expect_state, hidden, pending, plain, same_as_eager
from tests.networks import classifier, images
from tests.support import CLOSE, check, raised, state_of


def test_lazy_conjugate_and_negative_bits_are_honoured(device):
    def program():
        z = torch.complex(pending(device), hidden(device))
        conjugate = z.conj()
        negative = conjugate.imag
        products = conjugate * z, conjugate[0, 0] @ z[0, 0].mH, negative * 2 + 1, negative.sum()
        return products, torch._neg_view(pending(device)) + 1, conjugate.is_conj(), negative.is_neg()

    same_as_eager(program)


@pytest.mark.parametrize("make", [plain, pending, hidden])
def test_writes_bump_versions(device, make):
    def program():
        tensors, other = [make(device), make(device)], pending(device)
        torch._foreach_add_(tensors, 1)
        tensors[0].mul_(other)
        tensors[1][0].copy_(other[1])
        torch.add(other, 1, out=tensors[0])
        return [tensor._version for tensor in tensors], other._version, tensors

    same_as_eager(program)


def test_custom_op_defined_inside_the_block_reads_writes_and_differentiates(device):
    def program():
        @torch.library.custom_op("eagerlayout_tests::triple", mutates_args=())
        def triple(x: torch.Tensor) -> torch.Tensor:
            return x * 3

        @torch.library.custom_op("eagerlayout_tests::bump", mutates_args=["x"])
        def bump(x: torch.Tensor) -> None:
            x.add_(1)

        triple.register_autograd(lambda ctx, grad: grad * 3)
        leaf, target = hidden(device).requires_grad_(), hidden(device)
        reader = target * 2
        bump(target)
        return torch.autograd.grad(triple(leaf * 2).square().sum(), leaf), reader, target

    same_as_eager(program)


@pytest.mark.filterwarnings("ignore:Warning only once for all operators")
def test_a_skipped_op_runs_the_kernel_that_replaced_torchs(device, aten_library):
    x = images(device)
    aten_library.impl("relu", torch.abs, device.upper())
    assert torch.equal(x.relu(), x.abs())
    check(lambda: (x * 2).relu() + 1, expect={"launches": 2}, skip="relu")


def test_composite_ops_are_optimised_in_inference_mode(device):
    model, x = classifier(device).eval(), images(device)
    expect = {"hidden_convs": 2, "folds": 1, "launches": bool, "python_calls": 0}
    check(torch.inference_mode()(lambda: model(x)), expect=expect, tolerance=CLOSE)


def test_inference_tensors_keep_their_restrictions(device):
    def program():
        normal = pending(device)
        with torch.inference_mode():
            made, view = pending(device), normal[0]
            normal.add_(1)
        weight = plain(device).requires_grad_()
        errors = raised(lambda: made.add_(1)), raised(lambda: made * weight), raised(lambda: made._version)
        return [t.is_inference() for t in (made, made[0], view, made + 1)], errors, made, normal

    same_as_eager(program)


def test_saving_outputs_for_backward_calls_no_python(device):
    leaf = plain(device).requires_grad_()

    def program():
        return torch.autograd.grad((leaf / 8).exp().softmax(1).cumprod(2).tanh().sum(), leaf)

    check(program, expect={"python_calls": 0, "launches": bool}, tolerance=CLOSE)


def test_new_sizes_and_scalars_call_no_python(device):
    def run(size, scalar):
        x = plain(device, (size, size + 1))
        return (x * scalar + x.sum(1, keepdim=True)).clamp(min=scalar).tolist()

    with eagerlayout.enable():
        run(5, 0.5)
        eagerlayout.reset_stats()
        run(9, 2.5)
    assert eagerlayout.stats().python_calls == 0 and eagerlayout.stats().launches > 0


def test_composites_that_take_another_path_under_a_mode_give_eagers_results(device):
    def program():
        x = hidden(device).flatten(2).requires_grad_()
        results = F.max_pool1d(x.detach(), 2), x @ x[0].t(), x.prod(0), x.masked_fill(x > 0, x[0, 0, 0])
        return results, torch.autograd.grad(sum(result.sum() for result in results[1:]), x)

    check(program, expect="hidden_convs", tolerance=CLOSE)


def test_errors_that_depend_on_values_or_offsets_are_raised_on_every_call(device):
    def program():
        x = pending(device)
        half, whole, flat = x.half(), x.int(), x.flatten()
        calls = [
            *(lambda fill=fill: half.masked_fill(x > 0, fill) for fill in (-1e4, -1e9)),
            *(lambda power=power: whole.pow(power) for power in (3, -1)),
            *(lambda start=start: flat[:8].add_(flat[start : start + 8]) for start in (8, 4)),
        ]
        outcomes = [raised(call) for call in calls]
        assert [outcome is None for outcome in outcomes] == [True, False] * 3
        return outcomes, x

    same_as_eager(program)


def test_random_ops_fill_eagers_memory_order(device):
    def program():
        like, in_place = torch.rand_like(hidden(device)), hidden(device).normal_()
        return like, in_place, F.dropout(hidden(device), 0.5), torch.rand(3, device=device)

    same_as_eager(program)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_child_runs_as_stock_and_reads_the_parents_tensors(forced):
    want = pending("cpu").tolist(), hidden("cpu").tolist()
    torch.manual_seed(0)
    with eagerlayout.enable():
        tensors = pending("cpu"), hidden("cpu")
        child = os.fork()
        if child == 0:
            passed = False
            try:
                torch.set_num_threads(1)
                passed = tuple(t.tolist() for t in tensors) == want and state_of(tensors[0] * 2) == "plain"
            finally:
                os._exit(not passed)
        assert state_of(tensors[0]) == "stored", "each child would compute its own copy"
    assert os.waitpid(child, 0)[1] == 0


def test_finalizers_may_use_tensors_while_the_runtime_is_at_work(device):
    seen = []

    class Finalizer:
        def __init__(self):
            self.tensor = pending(device)
            self.cycle = self

        def __del__(self):
            seen.append(bool(((self.tensor + 1) % 2 == 0).all()))

    thresholds = gc.get_threshold()
    gc.set_threshold(5, 1000, 1000)
    try:
        with eagerlayout.enable():
            for _ in range(10):
                Finalizer()
                (hidden(device) * 3).tolist()
    finally:
        gc.set_threshold(*thresholds)
    gc.collect()
    assert seen == [True] * 10


def test_python_object_freed_by_a_flush_may_use_tensors(device):
    seen = []

    class Finalizer:
        def __del__(self):
            seen.append((other + 1).tolist() == (source * 2 + 1).tolist())

    with eagerlayout.enable():
        source, x = plain(device), plain(device)
        x.untyped_storage().attached = Finalizer()
        other, reader = source * 2, expect_state(x * 2, "pending")
        del x
        reader.tolist()
    assert seen == [True]


def test_a_finalizer_may_read_the_tensor_whose_evaluation_freed_its_storage(device):
    x, factor, seen = plain(device, (64, 64)), plain(device, (64, 64)), []
    want = (x * factor).tolist()
    weakref.finalize(factor.untyped_storage(), lambda: seen.append(narrow.tolist()))
    with eagerlayout.enable():
        product = x * factor
        del factor
        narrow = expect_state(product.bfloat16(), "pending")
        del product
        narrow.cumsum(0)
    torch.get_device_module(device).synchronize()
    assert seen == [want]


def test_threads_that_drop_and_force_shared_tensors_never_deadlock(forced):
    shared, errors = [], []
    # A thread that left its block early would flush what the others expect to be pending.
    finished = threading.Barrier(4, timeout=60)

    @eagerlayout.enable
    def work():
        for _ in range(30):
            shared.append(pending("cpu"))
            shared.append(hidden("cpu") * 2 + 1)
            shared.pop()
            if not (shared.pop(0) % 2 == 1).all():
                errors.append("an even number")
        finished.wait()

    threads = [threading.Thread(target=work, daemon=True) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert not any(thread.is_alive() for thread in threads) and not errors and not shared
    assert eagerlayout.stats().hidden_convs == 4 * 30
