"""The arithmetic behind the reported figures."""

import math

import pytest
import torch

from bench import host_time
from bench.harness import accuracy, profiling
from bench.models.report import Report


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("sm90_xmma_fprop_implicit_gemm_bf16bf16_bf16f32_f32_nhwckrsc_nhwc_tilesize128x128x64", "floor"),
        ("nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT", "floor"),
        ("void at::native::(anonymous namespace)::conv_depthwise2d_forward_kernel<3>", "floor"),
        ("void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<64>>", "floor"),
        ("triton_tem_fused_mm_0", "floor"),
        ("void cudnn::engines_precompiled::nchwToNhwcKernel<__nv_bfloat16>", "transpose"),
        ("void cudnn::engines_precompiled::nhwcToNchwKernel<__nv_bfloat16>", "transpose"),
        ("triton_poi_fused_convolution_relu_3", "generated"),
        ("fused_add_relu", "generated"),
        ("fused_convolution_relu", "floor"),
        ("void cudnn::engines_precompiled::convertTensor_kernel<float>", "other"),
        ("void at::native::batch_norm_collect_statistics_channels_last_kernel<Var>", "other"),
    ],
)
def test_kernel_kinds(name, kind):
    assert profiling.kind_of(name) == kind


def test_kernel_summary():
    launches = [("void gemm", 1.0), ("nchwToNhwcKernel", 0.5), ("void gemm", 2.0)]
    summary = profiling.summarize([profiling.Kernel(*launch) for launch in launches])

    assert (summary["kernel_ms"], summary["floor_ms"], summary["transpose_count"]) == (3.5, 3.0, 1)
    assert summary["top_kernels"][0] == {"name": "gemm", "kind": "floor", "count": 2, "ms": 3.0}


def test_a_sampled_comparison_sees_every_channel(monkeypatch):
    monkeypatch.setattr(accuracy, "MAX_SAMPLE_ELEMENTS", 1100)
    expected = torch.ones(1024, 4)
    actual = expected.clone()
    actual[:, 1] = 0

    error = accuracy.relative_error(accuracy.snapshot([actual]), accuracy.snapshot([expected]))

    assert error == pytest.approx(0.5, abs=0.01)


def test_values_and_strides_are_compared_separately():
    tensor = torch.randn(3, 4)
    plain, transposed = accuracy.snapshot([tensor]), accuracy.snapshot([tensor.t().contiguous().t()])

    assert accuracy.relative_error(transposed, plain) == 0
    assert not accuracy.strides_match(transposed, plain)
    assert math.isnan(accuracy.relative_error(accuracy.snapshot([tensor * math.nan]), plain))


def test_the_mean_counts_an_unconverted_model_as_eager_and_hides_no_failure():
    def record(model, variant, **fields):
        return {"model": model, "mode": "train", "dtype": "bf16", "batch": 1, "variant": variant, **fields}

    report = Report(
        [
            record("resnet50", "eager", step_ms=8.0, step_spread=0),
            record("gpt2", "eager", step_ms=8.0, step_spread=0),
            record("resnet50", "channels_last", step_ms=2.0, step_spread=0),
            record("resnet50", "eagerlayout", step_ms=1.0, step_spread=0),
            record("gpt2", "eagerlayout", failure="prepare: the worker died with exit code -11"),
        ]
    )

    means = {mean["variant"]: mean["speedup"] for mean in report.geometric_means()}
    assert means == {"channels_last": pytest.approx(2.0), "eagerlayout": None}
    assert "FAILED" in report.tables()[-1]


def test_a_stack_counts_for_its_innermost_known_frame():
    main = "thread (7): MainThread;forward (model.py:9)"
    addmm = f"{main};at::_ops::addmm::call (libtorch_cpu.so);run (interceptor.cpp:90)"
    stacks = [
        f"{main};malloc (libc.so.6) 1",
        f"{addmm};begin (SmallVector.h:281) 2",
        f"{addmm};launch (command.cpp:70);cuLaunchKernel (libcuda.so.580) 4",
        f"{addmm};gemm (libtorch_cuda.so);cuLaunchKernel (libcuda.so.580) 8",
        f"{main};0x7f78a3b7f063 (?) 16",
        f"{main};synchronize (torch/cuda/__init__.py:1108);0x7f28 (libcuda.so.580) 32",
        "thread (8): eagerlayout-plans;wait_for_queued_slots (kernel_cache.cpp:92) 64",
    ]
    assert host_time.count_parts(stacks) == {
        "Python and torch's bindings": 1,
        "Ours: intercepting and falling back": 2,
        "Ours: launching": 4,
        "Libraries and ATen's kernels": 8,
        "Unknown": 16,
    }
