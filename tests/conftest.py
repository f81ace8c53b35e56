import os

import joblib
import pytest
import torch

import eagerlayout
from eagerlayout.config import cores
from eagerlayout.lowering.trace import Target
from eagerlayout.runtime import process, scope

# A mode remembers whether there was a core for the launch thread when it was made.
_modes_with_a_core_to_spare = {}


def pytest_addoption(parser):
    parser.addoption(
        "--launch-delay",
        type=int,
        metavar="MICROSECONDS",
        help="give the CPU a launch thread too, and have it sleep this long before each command",
    )


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_configure(config):
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """xdist's own count ignores affinity and a container's quota."""
    return joblib.cpu_count()


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch, pytestconfig, request):
    if (delay := pytestconfig.getoption("--launch-delay")) is not None:
        process.start().extension.test_launch_thread(True, delay)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    eagerlayout.reset_stats()
    modes = torch._C._len_torch_dispatch_stack()
    yield
    # A mode that one test leaves behind would fail the next ones instead.
    leaked = torch._C._len_torch_dispatch_stack() - modes
    for _ in range(leaked):
        torch._C._pop_torch_dispatch_stack(None)
    assert not leaked
    # So would a current stream.
    if request.node.get_closest_marker("gpu") and torch.cuda.current_stream() != torch.cuda.default_stream():
        torch.cuda.set_stream(torch.cuda.default_stream())
        pytest.fail("the test left a side stream current")


@pytest.fixture
def forced(monkeypatch):
    """No thresholds, and kernels compiled at once. On the CPU, fused graphs fall back to ATen."""
    monkeypatch.setenv("EAGERLAYOUT_FORCE", "1")
    monkeypatch.setenv("EAGERLAYOUT_CPU_KERNELS", "0")


@pytest.fixture
def cpu_kernels(forced, monkeypatch):
    """No thresholds, and C++ kernels compiled at once."""
    monkeypatch.delenv("EAGERLAYOUT_CPU_KERNELS")


@pytest.fixture
def switched_off_afterwards():
    yield
    eagerlayout.set_enabled(False)


@pytest.fixture
def without_onednn(monkeypatch):
    """Half-precision convolutions then train channels-last on any CPU, which under oneDNN they never do."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, forced, monkeypatch):
    """A device on which Triton kernels run: compiled on the GPU, interpreted on the CPU.

    A test marked `on_every_backend` also gets the CPU with C++ kernels.
    """
    if request.param == "cpp":
        request.getfixturevalue("cpu_kernels")
        return "cpu"
    if request.param == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    return request.param


@pytest.fixture
def slow_thread(device, monkeypatch):
    """A launch thread so slow that whatever can overtake a queued command does. The CPU gets one too."""
    monkeypatch.setattr(cores, "for_this_rank", lambda: 2)
    monkeypatch.setattr(scope, "_modes", _modes_with_a_core_to_spare)
    monkeypatch.setattr(scope, "_usual", None)
    extension = process.start().extension
    extension.test_launch_thread(True, 10_000)
    yield extension
    extension.test_launch_thread(False, 0)


@pytest.fixture
def gpu_lowerings(forced, monkeypatch):
    """CPU tensors take the lowerings that are written for the GPU, and their kernels are interpreted."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(Target, "on_gpu", True)
    forget_rules = process.start().extension.forget_rules
    forget_rules()
    yield
    forget_rules()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request, forced):
    """A device that takes the lowerings that are written for the GPU."""
    if request.param == "cpu":
        request.getfixturevalue("gpu_lowerings")
    return request.param


@pytest.fixture
def aten_library():
    """For giving built-in ops other kernels."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        yield library
