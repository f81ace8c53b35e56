"""Under torch.profiler the program runs as it does without, and each of its ops is counted once."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.autograd import DeviceType
from torch.distributed._tools.mem_tracker import MemTracker
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils.flop_counter import FlopCounterMode

import eagerlayout
from eagerlayout.runtime.hooks import profiler as hooks
from tests.lazy import plain
from tests.support import EXACT, check, on_every_backend, state_of

CPU = [ProfilerActivity.CPU]
CPU_AND_GPU = [ProfilerActivity.CPU, ProfilerActivity.CUDA]
on_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request, forced):
    """Like `device`, but on the CPU ATen computes each fusion plan."""
    return request.param


def small_net(device):
    layers = [nn.Conv2d(8, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.SiLU()]
    layers += [nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.Tanh(), nn.Conv2d(16, 16, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5)).to(device)


def chain(x, length=4):
    for _ in range(length):
        x = (x @ x).clamp(-2, 2)
    return x


@pytest.mark.parametrize("shapes", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_op_is_counted_once(where, without_onednn, shapes, dtype):
    """In half precision, the 1x1 convolution and the linear layer's padded rows are matmuls of our own."""
    net, x = small_net(where).to(dtype), torch.randn(4, 8, 12, 12, device=where, dtype=dtype)
    square = torch.randn(64, 64, device=where)
    ops = ("mm", "addmm", "conv2d", "convolution_backward", "relu", "tanh", "silu_backward")

    def calls_and_flops():
        with profile(activities=CPU, with_flops=shapes, record_shapes=shapes) as trace:
            for _ in range(5):
                torch.mm(square, square).relu().sum().item()
            net(x).sum().backward()
        rows = {row.key: (row.count, row.flops) for row in trace.key_averages()}
        return {op: rows[f"aten::{op}"] for op in ops}

    check(calls_and_flops, expect="hidden_convs")


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_flop_counter_counts_as_in_eager(where, grad_mode):
    net, x = small_net(where).eval(), torch.randn(4, 8, 12, 12, device=where)

    def flops():
        with grad_mode():
            net(x)
            with FlopCounterMode(display=False) as counter:
                if (y := net(x)).requires_grad:
                    y.sum().backward()
        return {str(op): count for op, count in counter.get_flop_counts()["Global"].items()}

    check(flops, expect="hidden_convs")


def test_the_memory_tracker_counts_as_in_eager(where):
    x = torch.randn(4, 8, 12, 12, device=where)

    def sizes():
        net, tracker = small_net(where), MemTracker()
        tracker.track_external(net)
        with tracker:
            net(x).sum().backward()
        return [tracker.get_tracker_snapshot(moment)[x.device] for moment in ("current", "peak")]

    check(sizes, expect="hidden_convs")


def test_record_shapes_leaves_tensors_lazy(where):
    conv, x = nn.Conv2d(8, 8, 3, bias=False).to(where), torch.randn(2, 8, 8, 8, device=where)
    with eagerlayout.enable(), profile(activities=CPU, record_shapes=True) as trace:
        hidden = conv(x)
        pending = hidden.sin()
        pending.cos()
        assert (state_of(hidden), state_of(pending)) == ("hidden", "pending")
    (sine,) = [event for event in trace.events() if event.name == "aten::sin"]
    assert sine.input_shapes == [[2, 8, 6, 6]]
    assert eagerlayout.stats().restores == 0


@pytest.mark.parametrize(
    "options", [{}, {"record_shapes": True, "with_stack": True}], ids=["plain", "shapes"]
)
def test_a_profiled_step_does_the_same_work(where, options):
    net, x = small_net(where), torch.randn(4, 8, 12, 12, device=where)

    def stats_under(context):
        net.zero_grad()
        eagerlayout.reset_stats()
        with context, eagerlayout.enable():
            net(x).sum().backward()
        stats = eagerlayout.stats()
        return stats.launches, stats.replays, stats.hidden_convs, stats.restores

    stats_under(contextlib.nullcontext())
    assert stats_under(profile(activities=CPU, **options)) == stats_under(contextlib.nullcontext())


@on_every_backend
def test_a_fused_kernel_has_a_row(device):
    x = torch.randn(8, 8, device=device)
    with profile(activities=CPU) as trace, eagerlayout.enable():
        (x * 2).relu() @ x
    (kernel,) = [event for event in trace.events() if event.name == "fused_mul_relu"]
    assert kernel.cpu_parent.name == "aten::mm"


def test_other_deferred_work_has_rows(forced):
    conv, x = nn.Conv2d(8, 8, 3), torch.randn(2, 8, 8, 8)
    with profile(activities=CPU) as trace, eagerlayout.enable(), torch.no_grad():
        conv(x).sin().tolist()
    rows = {row.key: row.count for row in trace.key_averages()}
    assert rows["eagerlayout::deferred_convolution"] == rows["aten::convolution"] == 1
    assert rows["eagerlayout::sin"] == rows["aten::sin"] == 1


@pytest.mark.parametrize("shapes", [False, True])
def test_the_launch_thread_keeps_running(device, slow_thread, shapes):
    with profile(activities=CPU, record_shapes=shapes):
        check(lambda: chain(plain(device, (8, 8))), expect={"queued": 8, "waits": 1}, tolerance=EXACT)


def test_a_queued_op_is_counted_once(device, slow_thread):
    x, step = plain(device, (8, 8)), eagerlayout.enable(chain)
    step(x)
    eagerlayout.reset_stats()
    with profile(activities=CPU) as trace:
        step(x)
    assert eagerlayout.stats().queued == 8
    assert sum(event.name == "aten::mm" for event in trace.events()) == 4


def test_a_memory_profile_keeps_work_on_the_programs_thread(device, slow_thread):
    with profile(activities=CPU, profile_memory=True):
        check(lambda: chain(plain(device, (8, 8))), expect={"queued": 0, "launches": 4}, tolerance=EXACT)
    check(lambda: chain(plain(device, (8, 8))), expect={"queued": 8}, tolerance=EXACT)


def test_the_launch_threads_calls_stay_on_its_own_track(device, slow_thread):
    with eagerlayout.enable():
        chain(plain(device, (8, 8)))
    launcher = slow_thread.launch_thread_ids()[0]
    events = [
        SimpleNamespace(device_type=DeviceType.CPU, device_resource_id=launcher, thread=1),
        SimpleNamespace(device_type=DeviceType.CPU, device_resource_id=launcher + 1, thread=1),
    ]
    assert [event.thread for event in hooks._wrap_parse(lambda: events)()] == [launcher, 1]


@pytest.mark.gpu
def test_fused_kernels_carry_their_ops_names(forced):
    @eagerlayout.enable
    def step(x):
        return (x * 2).sigmoid().neg()

    x = torch.randn(256, 256, device="cuda")
    step(x)
    with profile(activities=CPU_AND_GPU) as trace:
        step(x)
        torch.cuda.synchronize()
    kernels = [event.name for event in trace.events() if event.device_type == DeviceType.CUDA]
    assert "fused_mul_sigmoid_neg" in kernels


@on_gpu
def test_a_queued_kernel_belongs_to_the_op_that_asked_for_it(device, slow_thread):
    x, run = plain(device, (64, 64)), eagerlayout.enable(chain)
    run(x)
    eagerlayout.reset_stats()
    with profile(activities=CPU_AND_GPU) as trace, record_function("step"):
        run(x)
    assert eagerlayout.stats().queued == 8
    on_host = [event for event in trace.events() if event.device_type == DeviceType.CPU]
    for name in ("aten::mm", "fused_clamp"):
        rows = [event for event in on_host if event.name == name]
        assert len(rows) == 4
        assert all(row.kernels for row in rows)
        assert all(
            (kernel.name == "fused_clamp") == (name != "aten::mm") for r in rows for kernel in r.kernels
        )
    (step,) = [event for event in on_host if event.name == "step"]
    assert step.device_time_total > 0
    assert all(event.self_cpu_time_total >= -1 for event in on_host)
