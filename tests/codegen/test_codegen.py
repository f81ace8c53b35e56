"""Generated kernels, as a user reads them in `explain()`. EXPECTTEST_ACCEPT=1 rewrites the expectations."""

import pytest
import torch
from expecttest import assert_expected_inline

import eagerlayout


@pytest.fixture
def source_of(forced, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")

    def generate(program):
        kernels = eagerlayout.runtime.process.start().kernels
        # A name stands for every kernel of the same ops, so only this program's may be on record.
        monkeypatch.setattr(kernels, "sources", {})
        with eagerlayout.explain() as report, eagerlayout.enable():
            result = program()
        torch.testing.assert_close(result, program())
        (source,) = report.kernels.values()
        return source

    return generate


def test_pointwise_with_a_broadcast(source_of):
    x, bias = torch.randn(32, 64).bfloat16(), torch.randn(64).bfloat16()
    assert_expected_inline(
        source_of(lambda: (x - bias).abs().ceil()),
        """\
@triton.jit
def fused_sub_abs_ceil(x_extent, r_extent, x0_size, in0, in1, out0):
    x = tl.program_id(0) * 16384 + tl.arange(0, 16384)
    x_mask = x < x_extent
    x0 = x % x0_size
    x1 = x // x0_size
    v0 = tl.load(in0 + x, x_mask).to(tl.float32)
    v1 = tl.load(in1 + x0, x_mask).to(tl.float32)
    v2 = rt.round_bf16(v0 - v1)
    v3 = rt.round_bf16(tl.abs(v2))
    v4 = rt.round_bf16(libdevice.ceil(v3))
    tl.store(out0 + x, rt.to_bf16(v4), x_mask)
""",
    )


def test_persistent_reduction(source_of):
    x = torch.randn(32, 64)
    assert_expected_inline(
        source_of(lambda: x.trunc() - x.amin(1, keepdim=True)),
        """\
@triton.jit
def fused_trunc_min_sub(x_extent, r_extent, in0, in0_x_stride, out0, out0_x_stride):
    x = tl.program_id(0) * 128 + tl.arange(0, 128)[:, None]
    x_mask = x < x_extent
    r = tl.arange(0, 64)[None, :]
    r_mask = r < r_extent
    v0 = tl.load(in0 + (x * in0_x_stride + r), x_mask & r_mask)
    total2 = rt.min_over(tl.where(r_mask, v0, float("inf")), 1)
    v2 = total2
    v1 = libdevice.trunc(v0)
    v3 = v1 - v2
    tl.store(out0 + (x * out0_x_stride + r), v3, x_mask & r_mask)
""",
    )


def test_rows_added_up_by_the_kernel_that_reduces_them(source_of):
    x = torch.randn(40, 64)
    assert_expected_inline(
        source_of(lambda: (x.sum(0), x.amax(1, keepdim=True) * x)),
        """\
@triton.jit
def fused_max_mul_sum(x_extent, r_extent, in0, in0_x_stride, out0, out0_x_stride, out1, counters, partials):
    r = tl.arange(0, 64)[None, :]
    r_mask = r < r_extent
    tile3 = tl.zeros([32, 64], tl.float32)
    for x_start in range(tl.program_id(0) * 32, x_extent, tl.num_programs(0) * 32):
        x = x_start + tl.arange(0, 32)[:, None]
        x_mask = x < x_extent
        v0 = tl.load(in0 + (x * in0_x_stride + r), x_mask & r_mask)
        total1 = rt.max_over(tl.where(r_mask, v0, float("-inf")), 1)
        v1 = total1
        v2 = v1 * v0
        tl.store(out0 + (x * out0_x_stride + r), v2, x_mask & r_mask)
        tile3 += tl.where(x_mask, v0, 0)
    programs = tl.num_programs(0)
    groups = (programs + 15) // 16
    group = tl.program_id(0) // 16
    members = tl.minimum(programs - group * 16, 16)
    slots3 = partials.to(tl.pointer_type(tl.float32)) + 0 * (programs + groups) * r_extent + r
    tl.store(slots3 + tl.program_id(0) * r_extent, tl.sum(tile3, 0, keep_dims=True), r_mask)
    if rt.is_last(counters + 1 + group, members):
        tl.store(slots3 + (programs + group) * r_extent, rt.add_rows(slots3 + group * 16 * r_extent, members, r_extent, r_mask), r_mask)
        if rt.is_last(counters, groups):
            v3 = rt.add_rows(slots3 + programs * r_extent, groups, r_extent, r_mask)
            tl.store(out1 + r, v3, r_mask)
""",
    )


def test_column_reduction_split_among_thread_blocks(source_of):
    x = torch.randn(512, 64)
    assert_expected_inline(
        source_of(lambda: x.ceil().sum(0)),
        """\
@triton.jit
def fused_ceil_sum(x_extent, r_extent, in0, in0_r_stride, out0, r_chunk, counters, partials):
    x = tl.program_id(0) * 256 + tl.arange(0, 256)[:, None]
    x_mask = x < x_extent
    lanes = tl.arange(0, 64)[None, :]
    start = tl.program_id(1) * r_chunk
    stop = tl.minimum(start + r_chunk, r_extent)
    tile2 = tl.full([256, 64], 0, tl.float32)
    for r_start in range(start, stop, 64):
        r = r_start + lanes
        r_mask = r < r_extent
        v0 = tl.load(in0 + (x + r * in0_r_stride), x_mask & r_mask)
        v1 = libdevice.ceil(v0)
        tile2 = tile2 + tl.where(r_mask, v1, 0)
    total2 = tl.sum(tile2, 1, keep_dims=True)
    chunks = tl.num_programs(1)
    total2_slots = (partials + 0 * chunks * x_extent).to(tl.pointer_type(tl.float32))
    tl.store(total2_slots + (tl.program_id(1) * x_extent + x), total2, x_mask)
    if rt.is_last(counters + tl.program_id(0), chunks):
        tile2 = tl.full([256, 64], 0, tl.float32)
        for first_chunk in range(0, chunks, 64):
            chunk = first_chunk + lanes
            chunk_mask = x_mask & (chunk < chunks)
            tile2 = tile2 + tl.where(chunk_mask, tl.load(total2_slots + (chunk * x_extent + x), chunk_mask, cache_modifier=".cg"), 0)
        total2 = tl.sum(tile2, 1, keep_dims=True)
        v2 = total2
        tl.store(out0 + x, v2, x_mask)
""",
    )


def test_mean_and_variance_share_their_accumulators(source_of):
    x = torch.randn(512, 64)
    assert_expected_inline(
        source_of(lambda: torch.var_mean(x, 0)),
        """\
@triton.jit
def fused_var_welford_mean(x_extent, r_extent, in0, in0_r_stride, s1_0, out0, out1, r_chunk, counters, partials):
    x = tl.program_id(0) * 256 + tl.arange(0, 256)[:, None]
    x_mask = x < x_extent
    lanes = tl.arange(0, 64)[None, :]
    start = tl.program_id(1) * r_chunk
    stop = tl.minimum(start + r_chunk, r_extent)
    means1 = tl.zeros([256, 64], tl.float32)
    squares1 = tl.zeros([256, 64], tl.float32)
    iteration = tl.zeros([], tl.int32)
    for r_start in range(start, stop, 64):
        r = r_start + lanes
        r_mask = r < r_extent
        iteration += 1
        v0 = tl.load(in0 + (x + r * in0_r_stride), x_mask & r_mask)
        sample1 = tl.where(r_mask, v0, means1)
        delta1 = sample1 - means1
        means1 = tl.fma(delta1, 1 / iteration.to(tl.float32), means1)
        squares1 = tl.fma(delta1, sample1 - means1, squares1)
    lane_counts = (stop - start - lanes + 63) // 64
    counts1 = lane_counts.to(tl.float32)
    mean1 = rt.weighted_mean(means1, counts1, (stop - start).to(tl.float32))
    spread1 = means1 - mean1
    total1 = tl.sum(squares1 + counts1 * spread1 * spread1, 1, keep_dims=True)
    chunks = tl.num_programs(1)
    mean1_slots = (partials + 0 * chunks * x_extent).to(tl.pointer_type(tl.float32))
    tl.store(mean1_slots + (tl.program_id(1) * x_extent + x), mean1, x_mask)
    total1_slots = (partials + 1 * chunks * x_extent).to(tl.pointer_type(tl.float32))
    tl.store(total1_slots + (tl.program_id(1) * x_extent + x), total1, x_mask)
    if rt.is_last(counters + tl.program_id(0), chunks):
        means1 = tl.zeros([256, 64], tl.float32)
        squares1 = tl.zeros([256, 64], tl.float32)
        lane_counts = tl.zeros_like(lanes)
        for first_chunk in range(0, chunks, 64):
            chunk = first_chunk + lanes
            chunk_mask = x_mask & (chunk < chunks)
            chunk_counts = tl.where(chunk < chunks, tl.minimum(r_chunk, r_extent - chunk * r_chunk), 0)
            lane_counts += chunk_counts
            seen1 = (first_chunk // 64 * r_chunk).to(tl.float32)
            added1 = chunk_counts.to(tl.float32)
            share1 = tl.where(seen1 > 0, added1 / (seen1 + added1), 1)
            delta1 = tl.where(chunk_mask, tl.load(mean1_slots + (chunk * x_extent + x), chunk_mask, cache_modifier=".cg") - means1, 0)
            means1 = tl.fma(delta1, share1, means1)
            squares1 += tl.where(chunk_mask, tl.load(total1_slots + (chunk * x_extent + x), chunk_mask, cache_modifier=".cg"), 0)
            squares1 = tl.fma(seen1 * share1 * delta1, delta1, squares1)
        counts1 = lane_counts.to(tl.float32)
        mean1 = rt.weighted_mean(means1, counts1, r_extent.to(tl.float32))
        spread1 = means1 - mean1
        total1 = tl.sum(squares1 + counts1 * spread1 * spread1, 1, keep_dims=True)
        v1 = rt.divide(total1, r_extent.to(tl.float32) - s1_0)
        v2 = mean1
        tl.store(out0 + x, v1, x_mask)
        tl.store(out1 + x, v2, x_mask)
""",
    )
