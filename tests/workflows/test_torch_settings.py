"""Torch's global flags, allocators and kernel registry mean what they mean in eager."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import eagerlayout
from eagerlayout.native.toolchain import Compiler
from eagerlayout.runtime import process
from tests.lazy import awaiting_convolution, expect_state, hidden, pending, plain, same_as_eager
from tests.networks import conv, conv_and_norm, images
from tests.processes import run, run_python
from tests.support import CLOSE, HALF, assert_same, check, state_of

backends = torch.backends


@contextlib.contextmanager
def setting(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def set_again(owner, name):
    return lambda: setattr(owner, name, getattr(owner, name))


FLAGS = {
    "matmul.allow_tf32": set_again(backends.cuda.matmul, "allow_tf32"),
    "matmul.allow_fp16_accumulation": set_again(backends.cuda.matmul, "allow_fp16_accumulation"),
    "matmul.allow_bf16_reduced": set_again(backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    "cudnn.enabled": set_again(backends.cudnn, "enabled"),
    "cudnn.benchmark": set_again(backends.cudnn, "benchmark"),
    "mkldnn.enabled": set_again(backends.mkldnn, "enabled"),
    "mkldnn.deterministic": set_again(backends.mkldnn, "deterministic"),
    "mkldnn.conv.fp32_precision": set_again(backends.mkldnn.conv, "fp32_precision"),
    "nnpack": lambda: backends.nnpack.set_flags(True),
    "deterministic algorithms": lambda: torch.use_deterministic_algorithms(False),
    "flush_denormal": lambda: torch.set_flush_denormal(False),
}


@pytest.mark.parametrize("flag", FLAGS)
def test_deferred_ops_run_before_a_flag_changes(device, flag):
    with eagerlayout.enable():
        result = awaiting_convolution(device)
        FLAGS[flag]()
        assert state_of(result) != "pending"


@torch.no_grad()
def test_denormals_are_flushed_as_at_the_call():
    x, weight = torch.full((2, 16, 32, 32), 1e-20), torch.full((16, 16, 3, 3), 1e-21)

    def program():
        y = F.conv2d(x, weight)
        torch.set_flush_denormal(True)
        try:
            return y.view(torch.int32).clone() > 0
        finally:
            torch.set_flush_denormal(False)

    assert program().all()
    check(program, expect={"hidden_convs": 1})


@pytest.mark.gpu
@torch.no_grad()
def test_convolution_without_cudnn_follows_the_matmul_flag_at_the_call(forced):
    x, weight = torch.randn(4, 64, 32, 32, device="cuda"), torch.randn(64, 64, 3, 3, device="cuda")

    def program():
        with setting(backends.cudnn, "enabled", False):
            y = expect_state(F.conv2d(x, weight, dilation=2), "pending")
            with setting(backends.cuda.matmul, "allow_tf32", True):
                return y.cpu()

    check(program, expect="hidden_convs", tolerance={"rtol": 1e-4, "atol": 1e-3})


@pytest.mark.gpu
def test_pointwise_convolution_runs_when_split_k_is_forbidden(forced):
    x, weight = (torch.randn(size, device="cuda").bfloat16() / 8 for size in ((4, 64, 256), (64, 64, 1)))
    with setting(backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", (False, False)):
        check(lambda: F.conv1d(x, weight), expect="hidden_convs", tolerance=HALF)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@torch.no_grad()
def test_first_pass_makes_no_call_that_the_sync_debug_mode_rejects(forced, dtype):
    # The dilation leaves it to cuDNN, and the size makes it a problem that no other test has tried.
    net = torch.nn.Sequential(
        conv("cuda", dilation=3), torch.nn.ReLU(), *conv_and_norm("cuda"), torch.nn.ReLU()
    )
    net, x = net.to(dtype), images("cuda", size=13, dtype=dtype)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with eagerlayout.enable():
            results = [net(x).roll(1) for _ in range(3)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(results, [net(x).roll(1) for _ in range(3)], **HALF)
    assert eagerlayout.stats().folds == 3


@pytest.mark.gpu
def test_memory_pool_gets_just_what_is_made_in_it(forced):
    pool = torch.cuda.MemPool()

    def is_in_pool(tensor):
        return any(0 <= tensor.data_ptr() - each["address"] < each["total_size"] for each in pool.snapshot())

    def program():
        earlier = [pending("cuda"), hidden("cuda")]
        with torch.cuda.use_mem_pool(pool):
            inside = [earlier[0].clone(), earlier[1].bfloat16(), earlier[1] * 2]
            (earlier[0] * 2).roll(1)
        return [is_in_pool(tensor) for tensor in (*earlier, *inside, pending("cuda"))]

    assert program() == [False, False, True, True, True, False]
    same_as_eager(program)


ALLOCATOR = """
#include <dlfcn.h>
#include <cstddef>

template <class... Arguments>
static void driver(const char* name, Arguments... arguments) {
  reinterpret_cast<int (*)(Arguments...)>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), name))(arguments...);
}

extern "C" void* allocate(size_t bytes, int device, void*) {
  void *context = nullptr, *memory = nullptr;
  driver("cuDevicePrimaryCtxRetain", &context, device);
  driver("cuCtxSetCurrent", context);
  driver("cuMemAlloc_v2", &memory, bytes);
  return memory;
}

extern "C" void release(void* memory, size_t, int, void*) {
  driver("cuCtxSynchronize");
  driver("cuMemFree_v2", memory);
}
"""


@pytest.mark.gpu
def test_pluggable_allocator(tmp_path):
    (tmp_path / "allocator.cpp").write_text(ALLOCATOR)
    run(
        *Compiler.find().command,
        "-shared",
        "-fPIC",
        "allocator.cpp",
        "-o",
        "allocator.so",
        "-ldl",
        cwd=tmp_path,
    )
    run_python(
        f"""
        import torch
        allocator = torch.cuda.memory.CUDAPluggableAllocator("{tmp_path}/allocator.so", "allocate", "release")
        torch.cuda.memory.change_current_allocator(allocator)
        from tests.lazy import hidden, pending, plain, same_as_eager

        def program():
            x = plain("cuda")
            readers = x * 2 + pending("cuda"), hidden("cuda") + x
            return readers, x.add_(1).numpy(force=True).tolist()

        same_as_eager(program)
        """,
        EAGERLAYOUT_FORCE=1,
    )


@pytest.mark.gpu
def test_ops_run_one_by_one_while_a_kernel_does_not_load(forced, monkeypatch):
    started = process.start()
    unused = "shared_bytes extra_pointers programs_per_multiprocessor sums_rows partials parameters".split()
    fields = dict.fromkeys(unused, 0) | {
        "warps": 4,
        "x_block": 1024,
        "r_block": 1,
        "ops": 1,
        "reads_table": False,
    }
    broken = started.extension.Kernel(name="missing", cubin=b"no cubin", interpreter=None, **fields)
    monkeypatch.setattr(started.kernels, "compile_now", lambda slot: slot.install(broken))
    x = plain("cuda")
    # No other test has this kernel, which stays broken.
    check(
        lambda: x.int().abs().neg().double().floor().ceil(),
        expect={"launches": 0, "replays": bool},
        repeats=4,
    )


REPLACED = {
    "the op itself": ("relu", lambda x: x.clamp(0, 0.1), lambda y: y.relu()),
    "its in-place form": ("relu_", lambda x: x.clamp_(0, 0.1), lambda y: y.relu_()),
    "an op that its kernel calls": ("clamp_min", lambda x, low: x.clamp(low, 0.1), lambda y: y.relu()),
    "an op that only our decomposition calls": ("rsqrt", torch.zeros_like, lambda y: F.layer_norm(y, [8])),
}


@pytest.mark.filterwarnings("ignore:Warning only once for all operators")
@pytest.mark.parametrize("name", REPLACED)
@torch.no_grad()
def test_kernel_that_the_program_registers_runs_where_eager_runs_it(device, name):
    op, kernel, finish = REPLACED[name]
    layer, x = conv(device), images(device)
    stock = check(lambda: finish(layer(x)), expect="fused_ops", tolerance=CLOSE)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(op, kernel, device.upper())
        check(lambda: finish(layer(x)), expect="hidden_convs", tolerance=CLOSE)
    check(lambda: finish(layer(x)), expect={"fused_ops": stock.fused_ops}, tolerance=CLOSE)


@pytest.mark.filterwarnings("ignore:Warning only once for all operators")
def test_kernel_registered_in_a_block_serves_only_later_calls(forced):
    def program():
        before = expect_state(plain("cpu").neg(), "pending")
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("neg", torch.ones_like, "CPU")
            return before + 0, plain("cpu").neg()

    same_as_eager(program)


OVERRIDE = """
#include <ATen/ops/full_like.h>
#include <torch/library.h>

TORCH_LIBRARY_IMPL(aten, CPU, library) {
  library.impl("tanh", [](const at::Tensor& self) { return at::full_like(self, 7); });
}
"""


def test_kernel_that_a_shared_library_registers_runs(tmp_path):
    (tmp_path / "override.cpp").write_text(OVERRIDE)
    run(*Compiler.find().build_command("override.cpp", "override.so"), "-O0", cwd=tmp_path)
    run_python(
        f"""
        import torch, eagerlayout
        from tests.lazy import expect_state, pending

        with eagerlayout.enable():
            assert expect_state(pending("cpu").tanh(), "pending").max() <= 1
            torch.ops.load_library("{tmp_path}/override.so")
            assert pending("cpu").tanh().min() == 7
        """,
        EAGERLAYOUT_FORCE=1,
    )
