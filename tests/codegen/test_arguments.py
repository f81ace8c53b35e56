"""C++ lists a launch's arguments and Python a kernel's parameters. Each name must get the value it promises.

Every test gives its sizes, strides and scalars different values, so that two cannot swap unnoticed.
"""

import ctypes
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import ANY

import pytest
import torch
import torch.nn.functional as F

import eagerlayout
from eagerlayout.codegen.triton import casts, interpreter
from eagerlayout.ir.program import VECTOR
from eagerlayout.runtime import process
from tests.cpp_sources import cpp_constant

DTYPES = {f"*{casts.signature_type(dtype)}": dtype for dtype in (torch.float32, torch.bfloat16)}
# The result is 2 x 24 x 5 x 7. A position is one of its pixels or, if depthwise, a strip of up to 8 rows.
CONVOLUTIONS = [pytest.param(16, 1, 2 * 5 * 7, id="dense"), pytest.param(24, 24, 2 * 1 * 7, id="depthwise")]


@dataclass
class Pointer:
    address: int
    # The element there at the launch, if it is a float.
    first: float | None


def at(tensor):
    return Pointer(tensor.data_ptr(), ANY)


def holding(value):
    """For an operand that the runtime may have copied, to change its layout or to cache it."""
    return Pointer(ANY, value)


def filled(value, *sizes):
    return torch.full(sizes, value, dtype=torch.bfloat16)


def take_chunk_and_workspace(launch):
    """Removes and checks the arguments that a split reduction adds. Returns the length of a chunk."""
    counters, partials, chunk = (launch.pop(name) for name in ("counters", "partials", "r_chunk"))
    assert partials.address - counters.address == 4 * cpp_constant("device/lane.h", "kCounters")
    assert chunk > 0 and chunk % VECTOR == 0
    return chunk


@pytest.fixture(autouse=True)
def interpreted(forced, without_onednn, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")


@pytest.fixture
def run(monkeypatch):
    """Returns a program's result and, for each launch, the arguments by their parameters' names."""
    launches, convert = [], interpreter._argument

    def record(parameter, triton_type, value):
        if parameter.name == "x_extent":
            launches.append({})
        seen = Pointer(value, None) if parameter.type.startswith("*") else value
        if dtype := DTYPES.get(parameter.type):
            with torch._C._DisableTorchDispatch():
                element = bytearray(ctypes.string_at(value, dtype.itemsize))
                seen.first = torch.frombuffer(element, dtype=dtype).item()
        launches[-1][parameter.name] = seen
        return convert(parameter, triton_type, value)

    def run(program):
        with eagerlayout.enable():
            result = program()
        torch.testing.assert_close(result, program())
        return result, launches

    # Kernels outlive tests, so this is a function that even a cached kernel looks up at each launch.
    monkeypatch.setattr(interpreter, "_argument", record)
    return run


def test_strided_pointwise_kernel_with_scalars(run):
    a = torch.randn(400).as_strided((3, 5, 7), (101, 17, 2), 4)
    b = torch.randn(600).as_strided((3, 5, 7), (163, 29, 4), 9)
    result, (launch,) = run(lambda: F.hardtanh(a * 1.5 - b, -0.25, 0.75))
    assert launch == {
        "x_extent": 3 * 5 * 7, "r_extent": 1, "x0_size": 7, "x1_size": 5,
        "in0": at(a), "in0_x0_stride": 2, "in0_x1_stride": 17, "in0_x2_stride": 101, "s1_0": 1.5,
        "in2": at(b), "in2_x0_stride": 4, "in2_x1_stride": 29, "in2_x2_stride": 163,
        "s4_0": -0.25, "s4_1": 0.75, "out0": at(result),
    }  # fmt: skip


def test_concatenation(run):
    a = torch.randn(100).as_strided((5, 3), (13, 2))
    memory = torch.randn(200)
    # The kernel indexes `b` by the result's columns, so its pointer lies three columns before `b`.
    b = memory.as_strided((5, 7), (31, 4), 3 * 4)
    result, (launch,) = run(lambda: torch.cat([a * 1.5, b * 2.5], 1).abs())
    assert launch == {
        "x_extent": 5 * 10, "r_extent": 1, "x0_size": 10, "start0": 0, "out0": at(result),
        "low1": 0, "high1": 3, "in2": at(a), "in2_x0_stride": 2, "in2_x1_stride": 13, "s3_0": 1.5,
        "low4": 3, "high4": 10, "in5": at(memory), "in5_x0_stride": 4, "in5_x1_stride": 31, "s6_0": 2.5,
    }  # fmt: skip


def test_split_reduction(run):
    x = torch.ones(30000).as_strided((4, 300, 5), (7001, 11, 1))
    result, (launch,) = run(lambda: (x * 1.5).sum((0, 1)))
    assert take_chunk_and_workspace(launch) < 4 * 300
    assert launch == {
        "x_extent": 5, "r_extent": 4 * 300, "r0_size": 300,
        "in0": at(x), "in0_r0_stride": 11, "in0_r1_stride": 7001, "s1_0": 1.5, "out0": at(result),
    }  # fmt: skip


@pytest.mark.parametrize(("channels", "groups", "positions"), CONVOLUTIONS)
def test_convolution_with_a_bias_and_an_epilogue(run, channels, groups, positions):
    image, weight = filled(1, 2, channels, 11, 9), filled(2, 24, channels // groups, 3, 3)
    bias, slopes = filled(3, 24), filled(4, 24, 1, 1)
    residual = filled(5, 2, 24, 5, 7).contiguous(memory_format=torch.channels_last)

    def program():
        y = F.conv2d(image, weight, bias, stride=(2, 1), groups=groups)
        return F.hardtanh(F.leaky_relu(y, 0.25) * slopes + residual, -6, 2048)

    _, launches = run(program)
    (launch,) = (each for each in launches if "image" in each)
    # The next kernel copies the result to eager's layout.
    result = Pointer(launches[launches.index(launch) + 1]["in0"].address, ANY)
    assert launch == {
        "x_extent": positions, "r_extent": 24, "height": 11, "width": 9, "out_height": 5, "out_width": 7,
        "image": holding(1), "depth": channels, "weight": holding(2), "bias": holding(3),
        "s1_0": 0.25, "in2": holding(4), "in4": holding(5), "in4_x_stride": 24, "s6_0": -6, "s6_1": 2048,
        "out0": result, "out0_x_stride": 24,
    }  # fmt: skip


@pytest.mark.parametrize(("channels", "groups", "positions"), CONVOLUTIONS)
def test_convolution_gradients(run, channels, groups, positions):
    image, weight = filled(1, 2, channels, 11, 9), filled(2, 24, channels // groups, 3, 3)
    grad = filled(3, 2, 24, 5, 7)

    def program():
        leaves = [each.detach().requires_grad_() for each in (image, weight)]
        return torch.autograd.grad(F.conv2d(*leaves, stride=(2, 1), groups=groups), leaves, grad)

    _, launches = run(program)
    (of_input,) = (each for each in launches if each.get("image") == holding(3))
    (of_weight,) = (each for each in launches if "grad" in each)
    # Of the input's 11 rows, a dense kernel's position stands for 2, the stride, and a depthwise one's for 8.
    rows = 6 if groups == 1 else 2
    assert of_input == {
        "x_extent": 2 * rows * 9, "r_extent": channels,
        "height": 5, "width": 7, "out_height": 11, "out_width": 9,
        "image": holding(3), "depth": 24, "weight": holding(2), "out0": ANY, "out0_x_stride": channels,
    }  # fmt: skip
    assert take_chunk_and_workspace(of_weight) >= positions
    assert of_weight == {
        "x_extent": 24, "r_extent": positions, "height": 11, "width": 9, "out_height": 5, "out_width": 7,
        "image": holding(1), "depth": channels, "grad": holding(3), "out": ANY,
    }  # fmt: skip


def test_launch_with_the_wrong_number_of_arguments_raises(monkeypatch):
    kernels, slots = process.start().kernels, []
    make_kernel, compile_now = kernels._extension.Kernel, kernels.compile_now

    def miscounted(parameters, **fields):
        return make_kernel(parameters=parameters + 1, **fields)

    def compile_miscounted(slot):
        slots.append(slot)
        with monkeypatch.context() as patch:
            patch.setattr(kernels, "_extension", SimpleNamespace(Kernel=miscounted))
            patch.setattr(kernels, "_kernels", {})
            compile_now(slot)

    monkeypatch.setattr(kernels, "compile_now", compile_miscounted)
    x = torch.randn(5)
    with eagerlayout.enable():
        # No other test has this chain, so its kernel is not cached yet.
        y = x.ceil().neg().trunc().neg().floor().abs()
        try:
            with pytest.raises(RuntimeError, match=r"fused_ceil_\w+ takes 5 arguments, but got 4"):
                y.tolist()
        finally:
            for slot in slots:
                compile_now(slot)
    assert torch.equal(y, x.ceil().abs())
