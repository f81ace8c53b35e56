import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import eagerlayout


@pytest.mark.gpu
def test_fused_kernels_carry_their_ops_names(forced):
    @eagerlayout.enable
    def step(x):
        return (x * 2).sigmoid().neg()

    x = torch.randn(256, 256, device="cuda")
    step(x)
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as trace:
        step(x)
        torch.cuda.synchronize()
    on_gpu = [event.name for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert "fused_mul_sigmoid_neg" in on_gpu
