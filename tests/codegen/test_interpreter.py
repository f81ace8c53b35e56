import math
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("triton")

from eagerlayout.codegen.source import KernelSource, Parameter
from eagerlayout.codegen.triton import interpreter
from eagerlayout.codegen.triton.interpreter import interpret

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

TYPES = {
    torch.bool: "i1",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
FLOATS = [torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int32, torch.int64]


def kernel(body, *parameters):
    header = f"@triton.jit\ndef kernel({', '.join(parameter.name for parameter in parameters)}):\n"
    return KernelSource("kernel", header + textwrap.indent(textwrap.dedent(body), "    "), parameters, 4)


def run(body, grid=(1, 1), **arguments):
    """Each argument is a tensor, or a scalar as `(type, value)`."""
    typed = {
        name: (f"*{TYPES[value.dtype]}", value.data_ptr()) if torch.is_tensor(value) else value
        for name, value in arguments.items()
    }
    source = kernel(body, *(Parameter(name, type) for name, (type, _) in typed.items()))
    interpret(source)(grid, [value for _, value in typed.values()])


def pointwise(expression, *operands, dtype=None):
    out = torch.empty_like(operands[0], dtype=dtype)
    inputs = {f"{name}_in": operand for name, operand in zip("abc", operands, strict=False)}
    lines = [
        "i = tl.program_id(0) * 4096 + tl.arange(0, 4096)",
        *(
            f"{name[0]} = tl.load({name} + i, i < count, other=1, eviction_policy='evict_last')"
            for name in inputs
        ),
        f"tl.store(out + i, {expression}, i < count)",
    ]
    run("\n".join(lines), (math.ceil(len(out) / 4096), 1), out=out, count=("i32", len(out)), **inputs)
    return out


def samples(dtype):
    generator = torch.Generator().manual_seed(0)
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        edges = [
            0,
            0.1,
            0.5,
            1,
            1.5,
            2.5,
            3,
            1000,
            limits.tiny / 4,
            limits.tiny,
            limits.max,
            math.inf,
            math.nan,
        ]
        values = torch.cat([torch.tensor(edges, dtype=dtype), torch.randn(16, generator=generator).to(dtype)])
        return torch.cat([values, -values])
    limits = torch.iinfo(dtype)
    values = torch.randint(limits.min, limits.max, (16,), generator=generator)
    return torch.cat([values, torch.arange(-7, 8), torch.tensor([limits.min, limits.max])]).to(dtype)


def pairs(dtype):
    return torch.cartesian_prod(samples(dtype), samples(dtype)).T.contiguous()


def assert_same(actual, expected, signed_zeros=True):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    if signed_zeros and expected.is_floating_point():
        assert torch.equal(actual.signbit()[expected == 0], expected.signbit()[expected == 0])


class TestRounding:
    @pytest.fixture
    def boundaries(self):
        """Every bf16, with the fp32 values at and around the ties of bf16 and fp16."""
        low = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
        return ((torch.arange(2**16)[:, None] << 16) | low).flatten().int().view(torch.float32)

    def test_narrowing(self, boundaries):
        assert_same(pointwise("rt.round_bf16(a)", boundaries), boundaries.bfloat16().float())
        assert_same(pointwise("rt.round_fp16(a)", boundaries), boundaries.half().float())
        for expression in ("rt.to_bf16(a)", "a"):
            assert_same(pointwise(expression, boundaries, dtype=torch.bfloat16), boundaries.bfloat16())

    def test_widening(self, boundaries):
        narrow = boundaries[::10].bfloat16()
        assert_same(pointwise("a.to(tl.float32)", narrow, dtype=torch.float32), narrow.float())

    @pytest.mark.parametrize("source", TYPES)
    @pytest.mark.parametrize("target", TYPES)
    def test_casts(self, source, target):
        values = torch.tensor([0, 0.5, 1, 2.75, 100, 127]).to(source)
        assert_same(pointwise("a.to(out.dtype.element_ty)", values, dtype=target), values.to(target))

    def test_bf16_arithmetic_is_on_numbers_not_bits(self):
        a, b = pairs(torch.bfloat16)
        assert_same(pointwise("a * b + 1.5", a, b), a * b + 1.5)
        assert_same(pointwise("a < b", a, b, dtype=torch.bool), a < b)

    def test_fma_rounds_once(self):
        a = torch.tensor([1 + 2**-12, 1 + 2**-12, 1 + 2**-12, math.inf, -0.0])
        b = torch.tensor([1 + 2**-12, 1 + 2**-12, 1 + 2**-12, 1, 1])
        c = torch.tensor([-1, 2**-80, -(2**-80), 1, -0.0])
        # The product is a tie in fp32, and fp64 is too narrow to keep the addend that breaks it.
        expected = torch.tensor([2**-11 + 2**-24, 1 + 2**-11 + 2**-23, 1 + 2**-11, math.inf, -0.0])
        assert_same(pointwise("tl.fma(a, b, c)", a, b, c), expected)


def unvectorised(function, a, b):
    """Strided operands take ATen's scalar loop, which shares its arithmetic with the CUDA kernel."""
    return function(*torch.stack([a, b], 1).T)


class TestHelpers:
    @pytest.mark.parametrize("dtype", [*FLOATS, torch.float16, torch.bfloat16, *INTEGERS])
    @pytest.mark.parametrize("name", ["floor_divide", "remainder", "fmod"])
    def test_division_with_remainder(self, name, dtype):
        a, b = pairs(dtype)
        if not dtype.is_floating_point:
            b[(b == 0) | (b.long() == -1)] = 2
        elif name == "floor_divide" and dtype not in FLOATS:
            # The CPU kernel rounds each step to these dtypes and the CUDA kernel does not, which shows
            # in large quotients.
            a[(a.float() / b).abs().nan_to_num(posinf=0) > 32] = 0
        assert_same(pointwise(f"rt.{name}(a, b)", a, b), unvectorised(getattr(torch, name), a, b))

    @pytest.mark.parametrize("dtype", [*FLOATS, torch.bfloat16, *INTEGERS])
    def test_extrema_and_negation(self, dtype):
        a, b = pairs(dtype)
        assert_same(pointwise("rt.maximum(a, b)", a, b), torch.maximum(a, b), signed_zeros=False)
        assert_same(pointwise("rt.minimum(a, b)", a, b), torch.minimum(a, b), signed_zeros=False)
        assert_same(pointwise("rt.negate(a)", a), -a)

    @pytest.mark.parametrize("dtype", FLOATS)
    def test_divide_and_sqrt(self, dtype):
        a, b = pairs(dtype)
        assert_same(pointwise("rt.divide(a, b)", a, b), a / b)
        assert_same(pointwise("rt.divide(0.1, a)", a), torch.full_like(a, 0.1) / a)
        roots = [math.nan if value < 0 else math.sqrt(value) for value in a.tolist()]
        assert_same(pointwise("rt.sqrt(a)", a), torch.tensor(roots, dtype=dtype))

    @pytest.mark.parametrize("name", ["divide", "floor_divide", "remainder", "fmod", "maximum", "minimum"])
    def test_operands_broadcast(self, name):
        a, b, out = torch.tensor([[-7.5], [2.0]]), torch.tensor([2.0, -3.0, 0.25, 9.0]), torch.empty(2, 4)
        body = f"""
            i, j = tl.arange(0, 2)[:, None], tl.arange(0, 4)[None, :]
            tl.store(out + i * 4 + j, rt.{name}(tl.load(a + i), tl.load(b + j)) + rt.{name}(s, 2.0))
        """
        run(body, a=a, b=b, out=out, s=("fp32", -5.0))
        function = getattr(torch, name)
        assert_same(out, function(a, b) + function(torch.tensor(-5.0), torch.tensor(2.0)))

    @pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
    @pytest.mark.parametrize("axis", [0, 1])
    @pytest.mark.parametrize(
        ("expression", "reference"),
        [
            ("rt.max_over(x, {})", torch.amax),
            ("rt.min_over(x, {})", torch.amin),
            ("tl.sum(x, {}, keep_dims=True)", torch.sum),
        ],
    )
    def test_reductions_keep_dimensions_and_nans(self, expression, reference, axis, dtype):
        x = torch.randint(-99, 99, (8, 32), generator=torch.Generator().manual_seed(0)).to(dtype)
        if dtype.is_floating_point:
            x[3, 5] = math.nan
        expected = reference(x, axis, keepdim=True).expand(8, 32).clone()
        body = f"""
            pointers = data + tl.arange(0, 8)[:, None] * 32 + tl.arange(0, 32)[None, :]
            x = tl.load(pointers)
            tl.store(pointers, {expression.format(axis)})
        """
        run(body, data=x)
        assert_same(x, expected)

    def test_a_reduction_with_its_own_combining_function(self):
        x, out = torch.tensor([1.0, 7.0, -9.0, 7.0]), torch.empty(2, dtype=torch.int32)
        body = """
            values = tl.load(x + tl.arange(0, 4))
            _, index = tl.reduce((values, tl.arange(0, 4)), 0, tl.standard._argmax_combine_tie_break_left)
            tl.store(out, index)
            tl.store(out + 1, tl.min(values, 0))
        """
        run(body, x=x, out=out)
        assert out.tolist() == [1, -9]


@pytest.mark.parametrize("dtype", FLOATS)
class TestLibdevice:
    @pytest.mark.parametrize(
        "name",
        [
            *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "rsqrt"),
            *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
            *("floor", "ceil", "trunc", "rint", "signbit", "isnan", "isinf"),
        ],
    )
    def test_unary(self, name, dtype):
        a = samples(dtype)
        expected = getattr(torch, {"rint": "round"}.get(name, name))(a)
        actual = pointwise(f"libdevice.{name}(a)", a, dtype=expected.dtype)
        torch.testing.assert_close(actual, expected, equal_nan=True)

    @pytest.mark.parametrize("name", ["atan2", "pow", "fmod", "copysign", "hypot"])
    def test_binary(self, name, dtype):
        a, b = pairs(dtype)
        expected = unvectorised(getattr(torch, name), a, b)
        torch.testing.assert_close(pointwise(f"libdevice.{name}(a, b)", a, b), expected, equal_nan=True)

    def test_what_would_not_compile_does_not_run(self, dtype):
        with pytest.raises(KeyError):
            pointwise("libdevice.exp(a.to(tl.float16))", samples(dtype))


class TestLaunching:
    @pytest.mark.parametrize(
        ("dtype", "value"),
        [
            (torch.float32, 0.1),
            (torch.float64, 0.1),
            (torch.float32, -0.0),
            (torch.int32, -3),
            (torch.int64, 3),
        ],
    )
    def test_a_scalar_has_its_declared_type(self, dtype, value):
        out = torch.empty((), dtype=dtype)
        body = "tl.static_assert(value.dtype == out.dtype.element_ty)\ntl.store(out, value * 1000000007)"
        run(body, out=out, value=(TYPES[dtype], value))
        assert_same(out, torch.tensor(value, dtype=dtype) * 1000000007)

    def test_values_are_checked(self):
        launch = interpret(kernel("pass", Parameter("size", "i32", 8)))
        with pytest.raises(ValueError, match="size must be a multiple of 8"):
            launch((1, 1), [12])
        with pytest.raises(OverflowError):
            launch((1, 1), [2**31])
        with pytest.raises(TypeError, match="takes 1 values"):
            launch((1, 1), [])

    def test_booleans(self):
        a, b = torch.tensor([[True, True, False, False], [True, False, True, False]])
        assert_same(pointwise("a & ~b", a, b), a & ~b)
        assert_same(pointwise("(a and not b) or (b and False)", a, b), a & ~b)
        assert_same(pointwise("rt.maximum(a, b)", a, b), a | b)
        assert_same(pointwise("(count > 0) & a", a), a)
        # As on the GPU, and unlike torch.
        assert_same(pointwise("a + b", a, b), a ^ b)

    def test_a_split_reduction_that_the_last_program_finishes(self):
        body = """
            row, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
            total = tl.zeros([16], tl.float32)
            for start in range(split * chunk, tl.minimum(split * chunk + chunk, size), 16):
                tl.static_assert(start.dtype == tl.int64)
                i = start + tl.arange(0, 16)
                total += tl.load(x + row * size + i, i < size, other=0.0)
            tl.store(partial + row * splits + split, tl.sum(total, 0))
            tl.debug_barrier()
            if tl.atomic_add(arrived + row, 1, sem="acq_rel") == splits - 1:
                j = tl.arange(0, 4)
                parts = tl.load(partial + row * splits + j, j < splits, other=0.0, cache_modifier=".cg")
                tl.store(out + row, tl.load(out + row) + parts.sum())
        """
        x, out, arrived = torch.arange(180.0).view(2, 90), torch.zeros(2), torch.zeros(2, dtype=torch.int32)
        sizes = {"size": ("i64", 90), "chunk": ("i32", 32)}
        run(body, (2, 3), x=x, out=out, partial=torch.empty(2, 3), arrived=arrived, **sizes)
        assert_same(out, x.sum(1))
        assert arrived.tolist() == [3, 3]

    def test_threads_keep_their_own_program_ids(self):
        body = "tl.store(out + tl.program_id(0), tl.program_id(0) + tl.num_programs(0))"
        launch = interpret(kernel(body, Parameter("out", "*i64")))
        outs = [torch.empty(size, dtype=torch.int64) for size in range(300, 304)]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda out: launch((len(out), 1), [out.data_ptr()]), outs))
        assert all(torch.equal(out, torch.arange(len(out)) + len(out)) for out in outs)

    def test_no_torch_op_is_called(self):
        class Forbid(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                raise AssertionError(func)

        out = torch.zeros(1)
        with Forbid():
            run("tl.store(out, rt.sqrt(9.0))", out=out)
        assert out.item() == 3


USER_PROGRAM = """
import os
import torch, triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from eagerlayout.codegen.triton.interpreter import interpret
from eagerlayout.codegen.source import KernelSource, Parameter

@triton.jit
def users(x):
    tl.store(x, tl.sum(tl.load(x + tl.arange(0, 4)), 0))

for _ in range(2):
    x = torch.full([4], 1.007)
    interpret({source!r})((1, 1), [x.data_ptr()])
    assert x[0] == 4 * torch.tensor(1.007).bfloat16(), x
    if os.environ["TRITON_INTERPRET"] == "1":
        x = torch.ones(4)
        users[(1,)](x)
        assert x[0] == 4
    else:
        triton.runtime.cache.triton_key = lambda: ""
        source = triton.compiler.ASTSource(users, {{"x": "*fp32"}})
        assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
"""


@pytest.mark.parametrize("interpreted", ["0", "1"])
def test_a_users_own_kernels_and_ours_do_not_disturb_each_other(interpreted, tmp_path):
    body = "tl.store(x, tl.sum(rt.round_bf16(libdevice.copysign(tl.load(x + tl.arange(0, 4)), 1.0)), 0))"
    script = tmp_path / "program.py"
    script.write_text(USER_PROGRAM.format(source=kernel(body, Parameter("x", "*fp32"))))
    environment = {
        **os.environ,
        "PYTHONPATH": str(Path(interpreter.__file__).parents[3]),
        "TRITON_CACHE_DIR": str(tmp_path),
        "TRITON_INTERPRET": interpreted,
    }
    result = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
