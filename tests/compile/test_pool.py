import contextlib
import dataclasses
import io
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from eagerlayout.codegen.source import KernelSource, Parameter
from eagerlayout.compile import pool as compiler_module
from eagerlayout.compile import toolchain, worker
from eagerlayout.compile.pool import CompileError, Compiler, available, worker_limit
from eagerlayout.config import cores

pytestmark = pytest.mark.skipif(not available(), reason="needs Triton")

TIMEOUT = 60
ROOT = Path(worker.__file__).parents[2]


def kernel(body, *parameters):
    header = f"@triton.jit\ndef kernel({', '.join(parameter.name for parameter in parameters)}):\n"
    return KernelSource("kernel", header + textwrap.indent(textwrap.dedent(body), "    "), parameters, 4)


def fill(value=0):
    return kernel(f"tl.store(out, {value})", Parameter("out", "*i32"))


def with_prologue(statement):
    """A kernel whose text runs `statement` in the worker."""
    return dataclasses.replace(fill(), text=f"import os, sys, time\n{statement}\n{fill().text}")


def stalled(marker):
    """A kernel that writes its worker's process id to `marker`, and never finishes compiling."""
    return with_prologue(f"open({str(marker)!r}, 'w').write(str(os.getpid())); time.sleep(600)")


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def stalled_pid(marker):
    wait_until(lambda: marker.exists() and marker.read_text())
    return int(marker.read_text())


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def worker_pid(compiler, folder):
    marker = folder / f"pid{time.monotonic_ns()}"
    compiler.submit(with_prologue(f"open({str(marker)!r}, 'w').write(str(os.getpid()))"), 90).result(TIMEOUT)
    return int(marker.read_text())


def start_program(body, *sources):
    prologue = (
        "import os, sys, time\n"
        "from eagerlayout.compile.pool import Compiler\n"
        "from eagerlayout.codegen.source import KernelSource, Parameter\n"
        f"compiler, sources = Compiler(max_workers=1), {sources!r}\n"
    )
    return subprocess.Popen(
        [sys.executable, "-c", prologue + textwrap.dedent(body)],
        cwd=ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Where workers put temporary files."""
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    monkeypatch.setenv("EAGERLAYOUT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "scratch"


@pytest.fixture
def compiler():
    compiler = Compiler(max_workers=1)
    yield compiler
    compiler.close()


class TestCompiling:
    def test_a_binary_has_what_a_launch_needs(self, compiler):
        source = kernel(
            "tl.store(x, tl.sum(tl.load(x + tl.arange(0, 1024)), 0))", Parameter("x", "*fp32", 16)
        )
        binary = compiler.submit(source, 90).result(TIMEOUT)
        assert binary.code.startswith(b"\x7fELF")
        assert (binary.name, binary.num_warps, binary.extra_pointers) == ("kernel", 4, 2)
        assert binary.shared_bytes > 0
        assert compiler.submit(source, 80).result(TIMEOUT).code != binary.code

    def test_it_needs_no_c_compiler(self, monkeypatch):
        for variable in ("PATH", "CC", "CXX"):
            monkeypatch.setenv(variable, "")
        with contextlib.closing(Compiler(max_workers=1)) as compiler:
            assert compiler.submit(fill(), 90).result(TIMEOUT).code.startswith(b"\x7fELF")

    def test_threads_share_one_compilation(self, compiler):
        with ThreadPoolExecutor(8) as pool:
            futures = list(pool.map(lambda _: compiler.submit(fill(), 90), range(8)))
        assert len(set(futures)) == 1
        assert not futures[0].cancel()
        futures[0].result(TIMEOUT)
        assert compiler.compiled == 1

    def test_a_warm_process_compiles_nothing_and_never_imports_triton(self, compiler):
        compiler.submit(fill(), 90).result(TIMEOUT)
        body = "print(compiler.submit(sources[0], 90).done(), compiler.compiled, 'triton' in sys.modules)"
        assert start_program(body, fill()).communicate(timeout=TIMEOUT)[0] == "True 0 False\n"

    def test_a_forgotten_kernel_comes_back_from_disk(self, compiler, monkeypatch):
        monkeypatch.setattr(compiler_module, "MAX_REMEMBERED", 1)
        first = compiler.submit(fill(0), 90)
        compiler.submit(fill(1), 90).result(TIMEOUT)
        again = compiler.submit(fill(0), 90)
        assert again is not first
        assert again.result(0) == first.result(TIMEOUT)
        assert compiler.compiled == 2

    def test_a_callback_may_wait_for_another_kernel(self, compiler):
        second = Future()
        first = compiler.submit(fill(0), 90)
        first.add_done_callback(lambda _: second.set_result(compiler.submit(fill(1), 90).result(TIMEOUT)))
        assert second.result(TIMEOUT).name == "kernel"

    def test_bad_kernels_fail_alone(self, compiler):
        pointer = Parameter("x", "*fp32", 16)
        descriptor = "tl.make_tensor_descriptor(x, [64], [1], [32])"
        failures = {
            "no_such_function": kernel("tl.no_such_function(x)", pointer),
            "SyntaxError": kernel("x +", pointer),
            "but its parameters are": dataclasses.replace(fill(), parameters=(pointer,)),
            "scratch memory": kernel(f"tl.store(x + tl.arange(0, 32), {descriptor}.load([32]))", pointer),
        }
        for message, source in failures.items():
            with pytest.raises(CompileError, match=message):
                compiler.submit(source, 90).result(TIMEOUT)
        assert compiler.submit(fill(), 90).result(TIMEOUT).code
        assert compiler.compiled == 1

    def test_the_worker_is_isolated(self, tmp_path, scratch, monkeypatch):
        home = tmp_path / "home"
        home.mkdir()
        for name, value in {"HOME": home, "TRITON_INTERPRET": 1, "PATH": "", "CC": "false"}.items():
            monkeypatch.setenv(name, str(value))
        compiler = Compiler(max_workers=1)
        pid = worker_pid(compiler, tmp_path)
        assert os.getpriority(os.PRIO_PROCESS, pid) == min(19, os.nice(0) + worker.NICENESS)
        check = "assert not {'torch', 'eagerlayout'} & set(sys.modules) and os.environ['EAGERLAYOUT'] == '0'"
        compiler.submit(with_prologue(check), 90).result(TIMEOUT)
        compiler.close()
        assert [*home.iterdir(), *scratch.iterdir()] == []


class TestWorkers:
    def test_a_dead_worker_fails_its_kernel_and_is_replaced(self, compiler, tmp_path):
        source = stalled(tmp_path / "pid")
        doomed, queued = compiler.submit(source, 90), compiler.submit(fill(), 90)
        os.kill(stalled_pid(tmp_path / "pid"), signal.SIGKILL)
        with pytest.raises(CompileError, match="ended with status -9"):
            doomed.result(TIMEOUT)
        assert queued.result(TIMEOUT).code
        assert compiler.submit(source, 90) is not doomed

    def test_a_worker_that_cannot_start_fails_the_kernel(self, compiler, tmp_path, monkeypatch):
        monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
        with pytest.raises(CompileError, match="could not start"):
            compiler.submit(fill(), 90).result(TIMEOUT)

    def test_a_worker_ignores_ctrl_c(self, compiler, tmp_path):
        pid = worker_pid(compiler, tmp_path)
        os.kill(pid, signal.SIGINT)
        assert worker_pid(compiler, tmp_path) == pid

    def test_an_idle_worker_retires(self, tmp_path):
        compiler = Compiler(idle_seconds=0.05)
        pid = worker_pid(compiler, tmp_path)
        wait_until(lambda: not is_running(pid))
        assert worker_pid(compiler, tmp_path) != pid
        compiler.close()

    def test_the_pool_grows_to_its_limit_and_closes_with_work_in_flight(self, tmp_path, scratch):
        before = set(threading.enumerate())
        compiler = Compiler(max_workers=2)
        futures = [compiler.submit(stalled(tmp_path / str(number)), 90) for number in range(3)]
        pids = [stalled_pid(tmp_path / str(number)) for number in range(2)]
        threads = set(threading.enumerate()) - before
        assert len(threads) == 2
        assert all(thread.daemon and thread.name.startswith("eagerlayout") for thread in threads)

        compiler.close()
        for future in [*futures, compiler.submit(fill(), 90)]:
            with pytest.raises(CompileError, match="closed"):
                future.result(0)
        assert not any(map(is_running, pids))
        assert not any(thread.is_alive() for thread in threads)
        assert list(scratch.iterdir()) == []

    @pytest.mark.parametrize("ending", ["sys.exit()", "os._exit(0)"])
    def test_exit_with_a_compile_in_flight_leaves_nothing(self, tmp_path, scratch, ending):
        body = f"compiler.submit(sources[0], 90); input(); {ending}"
        program = start_program(body, stalled(tmp_path / "pid"))
        pid = stalled_pid(tmp_path / "pid")
        assert program.communicate("\n", TIMEOUT)[0] == ""
        assert program.returncode == 0
        wait_until(lambda: not is_running(pid))
        assert list(scratch.iterdir()) == []

    def test_a_forked_child_neither_uses_nor_keeps_the_parents_worker(self, tmp_path):
        body = """
            import warnings
            warnings.simplefilter("ignore", DeprecationWarning)
            compiler.submit(sources[0], 90)
            input()
            if os.fork():
                os._exit(0)
            print(compiler.submit(sources[1], 90).result().name, flush=True)
            input()
        """
        program = start_program(body, stalled(tmp_path / "pid"), fill())
        pid = stalled_pid(tmp_path / "pid")
        print(file=program.stdin, flush=True)
        assert program.stdout.readline() == "kernel\n"
        wait_until(lambda: not is_running(pid))
        assert program.communicate("\n", TIMEOUT)[0] == ""


class TestWorkerLimit:
    @pytest.fixture(autouse=True)
    def big_idle_node(self, monkeypatch):
        for name in (*cores._LOCAL_RANK_COUNTS, "WORLD_SIZE", "LOKY_MAX_CPU_COUNT"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(os, "cpu_count", lambda: 64)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
        self.set_quota(monkeypatch, "max")

    def set_quota(self, monkeypatch, microseconds):
        path, exists, real_open = "/sys/fs/cgroup/cpu.max", os.path.exists, open

        def fake_open(name, *arguments, **options):
            if name == path:
                return io.StringIO(f"{microseconds} 100000")
            return real_open(name, *arguments, **options)

        monkeypatch.setattr(os.path, "exists", lambda name: name == path or exists(name))
        monkeypatch.setattr("builtins.open", fake_open)

    @pytest.mark.parametrize(
        ("variables", "limit"),
        [
            ({}, 8),
            ({"LOCAL_WORLD_SIZE": "8"}, 4),
            ({"LOCAL_WORLD_SIZE": "64"}, 1),
            ({"LOCAL_WORLD_SIZE": "1", "WORLD_SIZE": "64"}, 8),
            ({"LOCAL_WORLD_SIZE": "8", "SLURM_STEP_TASKS_PER_NODE": "1(x4)"}, 4),
            ({"OMPI_COMM_WORLD_LOCAL_SIZE": "16"}, 2),
            ({"SLURM_STEP_TASKS_PER_NODE": "8(x2),4"}, 4),
            ({"WORLD_SIZE": "512"}, 4),
            *(({"LOCAL_WORLD_SIZE": nonsense}, 8) for nonsense in ("", "0", "-2", "auto")),
        ],
    )
    def test_ranks_share_the_cores(self, monkeypatch, variables, limit):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        assert worker_limit() == limit

    def test_spawned_ranks_are_counted_by_their_process_group(self, monkeypatch):
        monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 8)
        assert worker_limit() == 4

    def test_affinity_counts(self, monkeypatch):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6))
        assert worker_limit() == 3

    @pytest.mark.parametrize(("microseconds", "limit"), [(400_000, 2), (50_000, 1)])
    def test_the_cgroups_quota_counts(self, monkeypatch, microseconds, limit):
        self.set_quota(monkeypatch, microseconds)
        assert Compiler()._max_workers == limit


def pointwise(expression, type):
    body = f"""
        i = tl.arange(0, 128)
        a, b = tl.load(x + i), tl.load(y + i)
        tl.store(x + i, {expression})
    """
    return kernel(body, Parameter("x", f"*{type}", 16), Parameter("y", f"*{type}", 16))


def every_helper(type):
    binary = ["maximum", "minimum", "fmod", "remainder", "floor_divide"]
    unary = ["negate"]
    if type in ("fp32", "fp64"):
        binary.append("divide")
        unary.append("sqrt")
    values = [
        *(f"rt.{name}({operands})" for name in binary for operands in ("a, b", "s, 3", "3, a")),
        *(f"rt.{name}({operand})" for name in unary for operand in "as"),
        "rt.max_over(a + b, 0)",
        "rt.min_over(a + b, 1)",
    ]
    lines = [
        "i, j = tl.arange(0, 4)[:, None], tl.arange(0, 32)[None, :]",
        "a, b, s = tl.load(x + i), tl.load(x + j), tl.load(x)",
        *(f"tl.store(x + i * 32 + j + {128 * n}, {value})" for n, value in enumerate(values)),
    ]
    return kernel("\n".join(lines), Parameter("x", f"*{type}", 16))


@pytest.fixture(scope="module")
def ptx(tmp_path_factory):
    """Compiles as a worker does, but in a process that answers with the PTX."""
    program = f"""
        import json, runpy, sys
        compile_kernel = runpy.run_path({worker.__file__!r})["compile_kernel"]
        for line in sys.stdin:
            print(json.dumps(compile_kernel(json.loads(line), 90).asm["ptx"]), flush=True)
    """
    environment = {**toolchain.current().environment, "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("ptx"))}
    command = [sys.executable, "-c", textwrap.dedent(program)]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def ptx(source):
            process.stdin.write(source.to_json() + b"\n")
            process.stdin.flush()
            return json.loads(process.stdout.readline())

        yield ptx


class TestGeneratedCode:
    @pytest.mark.parametrize("index", ["i32", "i64"])
    @pytest.mark.parametrize(("divisibility", "vectorised"), [(8, True), (4, False)])
    def test_sizes_divisible_by_eight_give_128_bit_accesses(self, ptx, index, divisibility, vectorised):
        body = """
            i = tl.program_id(0).to(count.dtype) * 1024 + tl.arange(0, 1024)
            mask = i < count
            column, row = i % columns, i // columns
            value = tl.load(x + column + row % rows * stride + row // rows * outer, mask).to(tl.float32)
            value += tl.load(bias + column, mask).to(tl.float32)
            tl.store(out + i, rt.to_bf16(value), mask)
        """
        pointers = [Parameter(name, "*bf16", 16) for name in ("x", "bias", "out")]
        sizes = [Parameter(name, index, divisibility) for name in ("count", "columns", "stride", "outer")]
        code = ptx(kernel(body, *pointers, *sizes, Parameter("rows", index)))
        accesses = re.findall(r"(?:ld|st)\.global\S*", code)
        assert (accesses == ["ld.global.v4.b32"] * 2 + ["st.global.v4.b32"]) == vectorised

    @pytest.mark.parametrize(
        ("expression", "type", "present", "absent"),
        [
            ("a * b + a", "fp32", r"mul\.rn\.f32", "fma"),
            ("tl.fma(a, b, a)", "fp32", r"fma\.rn\.f32", "ftz"),
            ("rt.round_bf16(a) + b", "fp32", r"cvt\.rn\.bf16\.f32", "ftz"),
            ("rt.round_fp16(a) + b", "fp32", r"cvt\.rn\.f16\.f32", "ftz"),
            ("rt.round_bf16(a.to(tl.float32) * b) + b", "bf16", r"mul\.rn\.(bf16|f32)", "fma"),
            ("rt.divide(a, b)", "fp32", r"div\.rn\.f32", "ftz|selp"),
            ("rt.divide(0.1, b)", "fp64", r"(?s)3FB999999999999A.*div\.rn\.f64", "approx"),
            ("rt.sqrt(a)", "fp32", r"sqrt\.rn\.f32", "ftz"),
            ("rt.sqrt(a)", "fp64", r"sqrt\.rn\.f64", "approx"),
            ("rt.negate(a)", "fp32", r"neg\.f32|xor\.b32", "sub"),
            ("rt.maximum(a, b)", "fp32", r"max\.NaN\.f32", "ftz"),
            ("libdevice.floor(a)", "fp32", r"cvt\.rmi\.f32", "ftz"),
            ("libdevice.rsqrt(a)", "fp32", r"rsqrt\.approx\.f32", "ftz"),
            ("libdevice.log1p(a)", "fp32", r"fma\.rn\.f32", "ftz"),
        ],
    )
    def test_arithmetic_is_exact(self, ptx, expression, type, present, absent):
        code = ptx(pointwise(expression, type))
        instructions = "\n".join(re.findall(r"^\t[a-z@].*", code, re.MULTILINE))
        assert re.search(present, instructions)
        assert not re.search(absent, instructions)

    @pytest.mark.parametrize("type", ["fp32", "fp64", "bf16", "i64", "u8"])
    def test_helpers_compile_for_blocks_scalars_and_literals(self, ptx, type):
        assert ".entry kernel" in ptx(every_helper(type))
