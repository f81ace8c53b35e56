"""CPU kernels by default: what gets one, when it comes, and what happens without a compiler."""

import os
import shutil
import threading

import pytest
import torch
import torch.nn.functional as F

import eagerlayout
from eagerlayout.codegen.source import KernelSource
from eagerlayout.compile import cpp, pool
from eagerlayout.config import cache
from eagerlayout.config.targets import CPU
from eagerlayout.runtime import process
from tests.processes import run_python
from tests.support import CLOSE, EXACT, assert_same, check, raised, state_of


def chain(x, length):
    """Each length is a structure of its own, and no other test uses these."""
    for _ in range(length):
        x = (x * 3).ceil().neg()
    return x


def settle(program):
    for _ in range(2):
        with eagerlayout.enable():
            program()
        eagerlayout.wait_for_kernels()


def test_ops_replay_until_their_kernel_is_ready(monkeypatch):
    release, submit = threading.Event(), pool.Compiler.submit
    monkeypatch.setattr(pool.Compiler, "submit", lambda *args: release.wait(60) and submit(*args))
    x = torch.randn(CPU.deferred_elements)
    try:
        check(lambda: chain(x, 5), expect={"launches": 0, "replays": 1}, tolerance=EXACT)
    finally:
        release.set()
    eagerlayout.wait_for_kernels()
    check(lambda: chain(x, 5), expect={"launches": 1, "replays": 0}, tolerance=EXACT)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_small_work_is_left_alone(requires_grad):
    small, large = (torch.randn(CPU.deferred_elements - less, requires_grad=requires_grad) for less in (1, 0))
    with eagerlayout.enable():
        assert [state_of(x * 2) == "pending" for x in (small, large)] == [False, True]


def test_a_target_out_of_range_raises_in_the_call():
    scores, target = torch.randn(64, 1000), torch.randint(1000, (64,))
    target[3] = -100
    settle(lambda: F.cross_entropy(scores, target))
    check(lambda: F.cross_entropy(scores, target), expect={"launches": 2, "replays": 0}, tolerance=CLOSE)
    for wrong in (1000, -1, 1 << 32):
        target[5] = wrong
        error = raised(lambda: F.cross_entropy(scores, target))
        with eagerlayout.enable():
            assert error and raised(lambda: F.cross_entropy(scores, target)) == error


def test_threads_run_one_kernel_at_once():
    inputs = [torch.randn(512, 1024) for _ in range(4)]
    results = {}

    def serve(number):
        for _ in range(20):
            with eagerlayout.enable():
                results[number] = (inputs[number] * inputs[0]).softmax(0)

    settle(lambda: (serve(0), serve(1)))
    eagerlayout.reset_stats()
    threads = [threading.Thread(target=serve, args=(number,)) for number in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert eagerlayout.stats().launches >= 80
    assert_same(
        [results[number] for number in range(4)], [(x * inputs[0]).softmax(0) for x in inputs], **CLOSE
    )


@pytest.fixture
def own_cache(tmp_path):
    process.start()
    for folder in cache.existing("native"):
        shutil.copytree(folder, tmp_path / "native", dirs_exist_ok=True)
    return tmp_path


SCRIPT = """
    import torch, eagerlayout

    x = torch.randn(256, 256)
    for _ in range(2):
        with eagerlayout.enable():
            y = (x * 2).relu() + 1
        assert torch.equal(y, (x * 2).relu() + 1)
        eagerlayout.wait_for_kernels()
    stats = eagerlayout.stats()
    print(stats.kernels_compiled, stats.launches > 0, stats.plans_built)
"""


def test_the_cache_serves_one_instruction_set_and_a_damaged_entry_is_rebuilt(own_cache):
    def run(**variables):
        return run_python(SCRIPT, EAGERLAYOUT_CACHE_DIR=own_cache, **variables).stdout.split()[:2]

    assert run() == ["1", "True"]
    (entry,) = (own_cache / "kernels").iterdir()
    assert run() == ["0", "True"]
    entry.write_bytes(entry.read_bytes()[:-100])
    assert run() == ["1", "True"]
    if torch.backends.cpu.get_cpu_capability() != "DEFAULT":
        assert run(ATEN_CPU_CAPABILITY="default") == ["1", "True"]


@pytest.mark.parametrize("variables", [{"PATH": "", "CXX": ""}, {"EAGERLAYOUT_CPU_KERNELS": 0}], ids=str)
def test_without_a_compiler_or_with_the_switch_off_nothing_is_deferred(variables):
    result = run_python(SCRIPT, **variables)
    assert result.stdout.split() == ["0", "False", "0"]
    assert "eagerlayout" not in result.stderr


def test_a_forked_child_waits_for_no_thread_of_its_parents():
    run_python("""
        import os, signal, threading, torch, eagerlayout
        from concurrent.futures import Future
        from eagerlayout.compile import pool

        torch.set_num_threads(2)
        x, weight = torch.randn(4, 8, 128, 128), torch.randn(8, 8, 3, 3)
        want = (x * 2 + 1).numpy()
        submitted = threading.Event()
        with eagerlayout.enable():
            y = x * 2 + 1
            shared, hidden = y.clone(), torch.conv2d(x, weight)
            y.sum().item()
            eagerlayout.wait_for_kernels()
            pool.Compiler.submit = lambda *_: submitted.set() or Future()
            (x * 5).ceil().numpy()
            submitted.wait()
            if (child := os.fork()) == 0:
                signal.alarm(60)
                eagerlayout.wait_for_kernels()
                is_right = (shared.numpy() == want).all() and hidden.numpy().any()
                os._exit(not (is_right and torch.get_num_threads() == 2))
        assert os.waitpid(child, 0)[1] == 0 and eagerlayout.stats().hidden_convs
    """)


def test_an_error_quotes_the_compiler():
    compiler = pool.Compiler(cpp.find())
    with pytest.raises(pool.CompileError, match="planted"):
        compiler.submit(KernelSource("broken", "#error planted")).result(60)
    compiler.close()


def test_closing_ends_a_compiler_that_hangs(tmp_path):
    os.mkfifo(started := tmp_path / "started")
    hangs = cpp.Toolchain(("sh", "-c", f"echo $PWD > {started}; exec sleep 600", "sh"), "hangs")
    compiler = pool.Compiler(hangs)
    future = compiler.submit(KernelSource("slow", ""))
    folder = started.read_text().strip()
    compiler.close()
    with pytest.raises(pool.CompileError, match="closed"):
        future.result(10)
    assert not os.path.exists(folder)
