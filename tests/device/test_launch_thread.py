"""When the launch thread runs, what it costs in waits and memory, and how it fails and ends."""

import contextlib
import os
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef

import eagerlayout
from eagerlayout.config import cores
from eagerlayout.config.limits import LIMITS
from eagerlayout.runtime import scope
from tests.lazy import hidden, plain
from tests.networks import classifier, loss_of
from tests.processes import run_python
from tests.shortage import SIDE, little_memory, out_of_memory
from tests.support import CLOSE, EXACT, assert_same, check, raised

pytestmark = pytest.mark.usefixtures("slow_thread")
on_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)


def chain(x, length=4):
    for _ in range(length):
        x = (x @ x).clamp(-2, 2)
    return x


def square(device, side=8):
    return plain(device, (side, side))


def test_the_program_waits_only_when_the_block_ends(device):
    check(lambda: chain(square(device)), expect={"queued": 8, "waits": 1}, tolerance=EXACT)


def test_a_training_step_is_queued(device, slow_thread):
    slow_thread.test_launch_thread(True, 1000)

    def step():
        with torch._C._DisableTorchDispatch():
            model = classifier(device)
        loss_of(model, device).backward()
        return [each.grad for each in model.parameters()], list(model.buffers())

    stats = check(step, expect="queued", tolerance=CLOSE)
    assert stats.queued > stats.launches > 4 * stats.waits


def test_empty_results_have_eagers_strides(device):
    check(lambda: (F.pad(hidden(device), (0, 1, 0, -4)), chain(square(device))), expect="queued", repeats=3)


def test_a_new_size_costs_one_wait_for_each_kind_of_call(device):
    x = square(device, 23)
    with eagerlayout.enable():
        chain(square(device, 40))
    with eagerlayout.explain() as report, eagerlayout.enable():
        chain(x, 10)
    waits = {entry.detail: entry.count for entry in report.entries if entry.kind == "wait"}
    assert waits == {"a call's sizes are new": 1, "the block was left": 1}


def test_more_commands_than_the_ring_holds(device, slow_thread):
    slow_thread.test_launch_thread(True, 100)

    def program():
        x = square(device)
        for _ in range(3001):
            x = x.roll(1)
        return x

    check(program, expect={"queued": 3001, "waits": bool}, tolerance=EXACT)


def test_errors_are_raised_by_their_call(device):
    def program():
        x = square(device)
        return x @ x, raised(lambda: x @ x[:3]), raised(lambda: x.topk(9)), x.topk(8).values

    check(program, expect="queued", tolerance=EXACT, repeats=3)


@on_gpu
def test_indexing(device):
    def program():
        x, index = square(device).requires_grad_(), torch.tensor([4, 0, 4], device=device)
        y = (x @ x)[index]
        y[index[1:2]] = 5
        y.sum().backward()
        return y, x.grad, y[y > 0]

    check(program, expect="queued", tolerance=EXACT, repeats=3)


def test_warnings_come_from_each_call(device):
    def program():
        x = square(device)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = (x @ x).var(0, correction=8)
        return result, [str(each.message).partition(" (Triggered")[0] for each in caught]

    check(program, expect="queued", repeats=3)


def test_call_that_reads_data_on_the_host_is_not_queued(device):
    def program():
        x, mask = square(device).half(), square(device) > 0
        fill = lambda value: x.roll(1).masked_fill_(mask, value)  # noqa: E731
        return fill(plain(device, ()) * 0), raised(lambda: fill(plain(device, ()) * 0 + 1e9))

    check(program, expect="queued", tolerance=EXACT, repeats=3)


def test_numbers_are_read_at_the_call(device):
    def program():
        x, factor, results = square(device), torch.tensor(1.0), []
        for _ in range(3):
            results.append(torch.ops.aten.hypot(x, factor))
            results.append(x.roll(int(factor)))
            factor += 1
        return results

    check(program, expect="queued", tolerance=EXACT, repeats=3)


def test_threads_share_the_queue(device, slow_thread):
    slow_thread.test_launch_thread(True, 200)
    inputs = [square(device) for _ in range(4)]
    results = {}

    def serve(index):
        for _ in range(5):
            with eagerlayout.enable():
                results[index] = chain(inputs[index]).tolist()

    threads = [threading.Thread(target=serve, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [results[index] for index in range(4)] == [chain(x).tolist() for x in inputs]
    assert eagerlayout.stats().queued > 100


# When work stays on the program's thread.

NOT_QUEUED = {"queued": 0, "launches": bool}


def test_switch(device):
    check(lambda: chain(square(device)), expect=NOT_QUEUED, launch_thread=False)


@pytest.mark.parametrize("variable", ["EAGERLAYOUT_LAUNCH_THREAD=0", "CUDA_LAUNCH_BLOCKING=1"])
def test_variable(device, monkeypatch, variable):
    x = square(device)
    monkeypatch.setattr(scope, "_modes", {})
    monkeypatch.setenv(*variable.split("="))
    check(lambda: chain(x), expect=NOT_QUEUED)


def test_rank_with_no_core_to_spare(device, monkeypatch):
    monkeypatch.setattr(scope, "_modes", {})
    monkeypatch.setattr(cores, "for_this_rank", lambda: 1)
    check(lambda: chain(square(device)), expect=NOT_QUEUED)


def test_kernel_in_python(device, aten_library):
    threads = []

    def fill(tensor, value):
        threads.append(threading.get_ident())
        return tensor

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        aten_library.impl("fill_diagonal_", fill, device.upper())
    check(lambda: chain(square(device).fill_diagonal_(1)), expect=NOT_QUEUED)
    assert set(threads) == {threading.get_ident()}


@on_gpu
def test_memory_history(device):
    torch.cuda.memory._record_memory_history()
    try:
        check(lambda: chain(square(device)), expect=NOT_QUEUED)
    finally:
        torch.cuda.memory._record_memory_history(None)
    check(lambda: chain(square(device)), expect="queued")


@on_gpu
def test_process_that_is_pinned_later(device):
    script = """
        import os, torch, eagerlayout
        x = torch.ones(8, 8, device="cuda")
        def queued():
            eagerlayout.reset_stats()
            with eagerlayout.enable():
                for _ in range(3000):
                    x @ x
            return eagerlayout.stats().queued
        assert queued()
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), {min(os.sched_getaffinity(0))})
        queued()
        assert not queued()
    """
    run_python(script)


def test_an_idle_thread_sleeps(device):
    def switches():
        tasks = [
            task for task in Path("/proc/self/task").iterdir() if "eagerlayout" in (task / "comm").read_text()
        ]
        assert tasks
        statuses = [(task / "status").read_text().splitlines() for task in tasks]
        return [
            [line for line in status if line.startswith("State") or "ctxt" in line] for status in statuses
        ]

    check(lambda: chain(square(device)), expect="queued")
    time.sleep(0.5)
    before = switches()
    time.sleep(0.2)
    assert switches() == before
    assert all("sleeping" in status[0] for status in before)


# Memory.


@on_gpu
def test_a_backlog_takes_no_memory(device):
    x = square(device, 1024)

    def peak(**options):
        for _ in range(2):
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            with eagerlayout.enable(**options):
                chain(x, 10)
        return torch.cuda.max_memory_allocated() - before

    assert peak() <= peak(launch_thread=False)
    assert eagerlayout.stats().queued >= 20


def test_temporaries_on_loan_are_bounded(device):
    vector, storages = plain(device, (1024,)), []

    def alive():
        return sum(not storage.expired() for storage in storages)

    with eagerlayout.enable():
        for _ in range(12):
            matrix = torch.empty(1024, 1024, device=device)
            storages.append(StorageWeakRef(matrix.untyped_storage()))
            matrix.mv(vector)
            assert alive() * matrix.nbytes <= LIMITS.lent_bytes + matrix.nbytes
        del matrix
        time.sleep(0.2)
        torch.empty(1, device=device)
        assert not alive()
    assert eagerlayout.stats().queued >= 11


def outer_product(column):
    """Its result does not fit in `little_memory`."""
    return column @ column.T


@pytest.fixture
def column(device):
    column = plain(device, (SIDE, 1))
    eagerlayout.enable(lambda: outer_product(column)[-1].roll(1))()
    return column


def test_value_survives_running_out_of_memory(device, column):
    with contextlib.ExitStack() as shortage:
        shortage.enter_context(little_memory(device))
        with out_of_memory(device), eagerlayout.enable():
            product = outer_product(column)
            row = product[-1].roll(1)
        assert eagerlayout.stats().queued
        # Only what needs the value raises again.
        assert_same(eagerlayout.enable(chain)(x := square(device)), chain(x))
        with out_of_memory(device):
            row.tolist()
    assert_same(row, (column[:, 0] * column[-1]).roll(1), **EXACT)
    assert product[0, 0] == column[0, 0] ** 2


def test_step_that_ran_out_of_memory_is_given_up(device, column):
    total, x = plain(device, (SIDE,)), square(device)
    before = total.clone()

    def step(column):
        return add_a_row(total, column).sum().item()

    eagerlayout.enable(step)(column * 0)
    with little_memory(device), eagerlayout.enable():
        with out_of_memory(device):
            step(column)
        if device == "cuda":
            torch.cuda.empty_cache()
        eagerlayout.reset_stats()
        result = chain(x)
        assert eagerlayout.stats().queued
    # As in eager, where the error would have come before the write.
    assert_same((total, result), (before, chain(x)), **EXACT)


def add_a_row(total, column):
    return total.add_(outer_product(column)[0].roll(1))


def settle_a_waiting_sum(x):
    waiting = (x * 2).sum(0)
    time.sleep(0.3)
    return waiting, x @ x


def use_another_thread(x):
    time.sleep(0.3)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(eagerlayout.enable(lambda: (x + 1).roll(1))).result()


@pytest.mark.parametrize("meanwhile", [settle_a_waiting_sum, use_another_thread])
def test_error_reaches_the_thread_whose_write_it_holds_up(device, column, meanwhile):
    total, x = plain(device, (SIDE,)), square(device)
    eagerlayout.enable(lambda: (add_a_row(total, column), meanwhile(x)))()
    with little_memory(device), out_of_memory(device), eagerlayout.enable():
        add_a_row(total, column)
        try:
            meanwhile(x)
        except RuntimeError:
            assert meanwhile is not use_another_thread
            raise


def test_failure_holds_up_only_the_tensors_that_it_writes(device, column):
    earlier, later, x = square(device), square(device), square(device)
    eagerlayout.enable(earlier.add_)(x)
    eagerlayout.enable(earlier.add_)(x)
    want = earlier.clone(), later + x
    with little_memory(device):
        with out_of_memory(device), eagerlayout.enable():
            product = outer_product(column)
            later.add_(x)
        assert torch.equal(earlier, want[0])
    assert torch.equal(later, want[1]) and product[0, 0] == column[0, 0] ** 2


# Interruptions.


def test_ctrl_c_during_a_wait(device, request):
    # A job in the background starts with the signal ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    x, results = square(device), []
    eagerlayout.enable(chain)(x)
    with pytest.raises(KeyboardInterrupt), eagerlayout.enable():
        results.append(chain(x, 10))
        threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT)).start()
        results[0].tolist()
        time.sleep(10)
    assert_same(results[0], chain(x, 10), **EXACT)
    assert eagerlayout.stats().queued


IN_A_SLOW_BLOCK = """
import os, sys, torch, eagerlayout
from eagerlayout.config import cores
from eagerlayout.runtime import process
cores.for_this_rank = lambda: 2
process.start().extension.test_launch_thread(True, 20_000)
x = torch.eye(8, device="{device}") * 2
eagerlayout.enable().__enter__()
y = x @ x @ x @ x
assert eagerlayout.stats().queued
"""


def test_fork(device):
    script = """
        if (child := os.fork()) == 0:
            is_right = x.is_cuda or y[0, 0].item() == 16
            del x, y
            os._exit(0 if is_right else 1)
        assert os.waitpid(child, 0)[1] == 0
        assert (y @ x)[0, 0].item() == 32
    """
    run_python(IN_A_SLOW_BLOCK.format(device=device) + f"if True:{script}", EAGERLAYOUT_FORCE=1)


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("sys.exit(3)", 3), ("raise ValueError", 1)])
def test_exit_with_commands_queued(device, ending, status):
    script = "import atexit; atexit.register(lambda: print((y @ x)[0, 0].item()))"
    script += IN_A_SLOW_BLOCK.format(device=device) + ending
    result = run_python(script, check=False, EAGERLAYOUT_FORCE=1)
    assert (result.returncode, result.stdout) == (status, "32.0\n"), result.stderr


@on_gpu
def test_capture_after_a_warm_up_on_the_launch_thread(device):
    script = """
        import torch, eagerlayout
        x, weight = torch.ones(2, 16, 8, 8, device="cuda"), torch.ones(16, 16, 3, 3, device="cuda")
        step = lambda: (y := torch.conv2d(x, weight)) @ y
        with eagerlayout.enable():
            step(), step()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                result = step()
            graph.replay()
        assert eagerlayout.stats().queued and torch.equal(result, step())
    """
    run_python(script)


@on_gpu
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_attention(device, backend, dropout):
    def program():
        x = torch.randn(2, 64, 4, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
        heads = (x * 0.5).transpose(1, 2)
        with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):
            y = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=dropout)
        (y * y).sum().backward()
        return y, x.grad, torch.rand(4, device=device)

    stats = check(program, expect="queued", tolerance={"rtol": 2e-2, "atol": 2e-2}, repeats=3)
    assert dropout or stats.queued == stats.launches + 2
