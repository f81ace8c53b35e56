"""Every row of the pointwise table against eager, on the values where kernels tend to differ."""

import itertools

import pytest
import torch

import eagerlayout
from eagerlayout.lowering import elementwise
from tests.support import CLOSE, EXACT, assert_same, check, on_every_backend, raised

DTYPES = [
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float64,
    torch.int64,
    torch.int8,
    torch.uint8,
    torch.bool,
]
FLOAT_EDGES = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    1.5,
    2.5,
    -2.5,
    3.0,
    -3.0,
    6.0,
    0.1,
    0.3,
    1e-40,
    6e-8,
    300.0,
    65504.0,
]
FLOAT_EDGES += [float("inf"), float("-inf"), float("nan")]
SCALARS = {
    "min": -1,
    "min_val": -1,
    "max": 2,
    "max_val": 2,
    "threshold": 1,
    "negative_slope": 0.1,
    "scale": 1.3,
}
OPTIONS = {
    "approximate": ["none", "tanh"],
    "rounding_mode": ["floor", "trunc"],
    "is_result": [False, True],
    "self_is_result": [False],
    "exponent": [2, 1, 3, 0.5, -0.5, -1, -2, 1.7],
    "alpha": [1, 3],
    "value": [1, 3],
}
ULPS = {torch.float64: 1e-13, torch.float32: 4e-6, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def operand(dtype, position, device):
    """The first two operands meet in every pair of edge values; random values follow."""
    if dtype.is_floating_point:
        edges, noise = (
            torch.tensor(FLOAT_EDGES, dtype=torch.float64),
            torch.randn(624, dtype=torch.float64) * 3,
        )
    else:
        info = torch.iinfo(torch.uint8 if dtype == torch.bool else dtype)
        edges = torch.tensor([0, 1, 2, 7, -1, -7, info.min, info.max, 0, 100] * 2)
        noise = torch.randint(-3, 4, (624,)) * torch.randint(0, 40, (624,))
    pairs = edges.repeat_interleave(len(edges)) if position % 2 else edges.repeat(len(edges))
    return torch.cat([pairs, noise]).to(dtype).to(device).view(16, 64)


def calls(op, dtype, device):
    """Arguments by name, once for each combination of options, and with a Python number as `other`."""
    choices = {}
    for position, argument in enumerate(op._schema.arguments):
        name = argument.name
        if "Tensor" in str(argument.type):
            choices[name] = [
                operand(torch.bool if name in ("condition", "mask") else dtype, position, device)
            ]
            if name == "other" and op._opname in ("add", "sub", "mul", "div", "floor_divide"):
                choices[name].append(0.3 if dtype.is_floating_point else 7)
        else:
            default = 0.3 if dtype.is_floating_point else True if dtype == torch.bool else 7
            choices[name] = OPTIONS.get(
                name,
                [
                    abs(SCALARS[name])
                    if dtype == torch.uint8 and name in SCALARS
                    else SCALARS.get(name, default)
                ],
            )
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def invoke(op, arguments):
    keywords = {each.name for each in op._schema.arguments if each.kwarg_only}
    return op(*(v for k, v in arguments.items() if k not in keywords), **{k: arguments[k] for k in keywords})


# The interpreter follows ATen's GPU kernels. These CPU kernels round or treat edge cases otherwise.
UNLIKE_ON_CPU = ("sqrt", "pow", "fmod", "remainder", "hardtanh_backward")


def is_bit_exact(row, arguments, backend):
    if backend == "cpp":
        return row.exact and not row.varies_on_cpu
    # The interpreter's float64 multiply-add rounds twice, and the CPU rounds `alpha`.
    return row.exact and (
        backend == "cuda" or (arguments.get("alpha", 1) == 1 and row.op._opname not in UNLIKE_ON_CPU)
    )


def compare_row(op, dtypes, backend):
    """Asserts that the op matches eager. Returns the dtypes in which a kernel ran it."""
    row, fused, wrong = elementwise.POINTWISE[op], set(), []
    device = "cuda" if backend == "cuda" else "cpu"
    for dtype in dtypes:
        for arguments in calls(op, dtype, device):
            error = raised(lambda: invoke(op, arguments))  # noqa: B023
            eagerlayout.reset_stats()
            with eagerlayout.enable():
                assert raised(lambda: invoke(op, arguments)) == error  # noqa: B023
                got = None if error else invoke(op, arguments)
            if not eagerlayout.stats().launches:
                continue
            fused.add(dtype)
            want = invoke(op, arguments)
            exact = is_bit_exact(row, arguments, backend) or not want.is_floating_point()
            ulps = ULPS.get(want.dtype, 0)
            if not exact and device == "cpu":
                # ATen's vectorised CPU kernels have edge cases that its GPU kernels do not share.
                tensors = [each for each in arguments.values() if isinstance(each, torch.Tensor)]
                tame = torch.stack(
                    [(each.double().abs() < 100) & (each.double().abs() > 1e-3) for each in tensors]
                ).all(0)
                got, want = got.where(tame, 0), want.where(tame, 0)
            try:
                assert_same(
                    got,
                    want,
                    **(EXACT if exact else {"rtol": ulps, "atol": ulps * (1 if device == "cuda" else 8)}),
                )
                if exact and backend != "cpu" and want.is_floating_point():
                    assert torch.equal(got.signbit() | got.isnan(), want.signbit() | want.isnan()), (
                        "a zero's sign"
                    )
            except AssertionError as failure:
                options = {k: v for k, v in arguments.items() if not isinstance(v, torch.Tensor)}
                wrong.append(f"{dtype} {options}: {' '.join(str(failure).split())}")
    assert not wrong, "\n".join(wrong)
    return fused


@pytest.mark.parametrize("op", elementwise.POINTWISE, ids=str)
def test_row_matches_eager(op, device):
    fused = compare_row(op, DTYPES, device)
    assert fused or (op is torch.ops.aten.native_dropout_backward.default and device == "cpu")


@pytest.mark.parametrize("op", elementwise.POINTWISE, ids=str)
@pytest.mark.parametrize("every_dtype", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_row_in_cpp_matches_eager(op, every_dtype, cpu_kernels):
    row = elementwise.POINTWISE[op]
    wanted = [each for each in DTYPES if each in row.dtypes - row.stock_on_cpu]
    fused = compare_row(op, DTYPES if every_dtype else wanted[:1] or DTYPES[:1], "cpp")
    assert not fused & row.stock_on_cpu
    # A whole division fuses only by a scalar.
    is_left_out = op._opname == "native_dropout_backward" or (
        row.stock_on_cpu and op._overloadname != "Scalar"
    )
    assert fused or is_left_out


@pytest.mark.parametrize("op", elementwise.POINTWISE, ids=str)
def test_row_as_written_for_the_gpu(op, gpu_lowerings):
    """Some rows have a form of their own there, which a machine without a GPU would never run."""
    dtype = torch.float32 if torch.float32 in elementwise.POINTWISE[op].dtypes else torch.int64
    launches = 0
    for arguments in calls(op, dtype, "cpu"):
        noise = {k: v[8:] if isinstance(v, torch.Tensor) else v for k, v in arguments.items()}
        if not raised(lambda: invoke(op, noise)):  # noqa: B023
            with eagerlayout.enable():
                got = invoke(op, noise)
            launches += eagerlayout.stats().launches
            assert_same(got, invoke(op, noise), **CLOSE)
    assert launches


@pytest.mark.parametrize("op", elementwise.POINTWISE, ids=str)
def test_row_has_eagers_strides_in_every_form(op, device, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    dtype = torch.float32 if torch.float32 in elementwise.POINTWISE[op].dtypes else torch.int64
    arguments = calls(op, dtype, device)[0]
    names = [name for name, each in arguments.items() if isinstance(each, torch.Tensor)]
    forms = [op, elementwise.in_place_variant(op), elementwise.out_variant(op)]

    def program():
        seen = []
        for shift, shape in itertools.product(range(4), [(4, 4, 8, 8), (16, 1, 64, 1)]):
            orders = [(0, 1, 2, 3), (0, 3, 1, 2), (2, 3, 1, 0), (1, 0, 3, 2)]
            laid_out = dict(arguments)
            for position, name in enumerate(names):
                order = orders[(shift + position) % 4]
                stored = [shape[order.index(dim)] for dim in range(4)]
                laid_out[name] = arguments[name].view(stored).permute(order).clone()
            result = invoke(op, laid_out)
            seen.append((result.dtype, result.shape, result.stride()))
            if forms[1] is not None:
                assert invoke(forms[1], laid_out) is laid_out["self"]
            if forms[2] is not None:
                assert invoke(forms[2], {**laid_out, "out": result}) is result
        return seen, laid_out[names[0]].clone().isnan()

    check(program, expect="launches" if device == "cuda" else "replays", repeats=1)


def recomputed(tensor):
    """The same values as an intermediate result, which replay may overwrite."""
    return torch.where(tensor > 0, tensor, tensor)


@pytest.mark.parametrize("op", elementwise.POINTWISE, ids=str)
def test_row_replays_bit_for_bit_in_every_form(op, forced):
    """Replay swaps an op for its in-place form, and back, but ATen's forms do not always round alike."""
    in_place, out = elementwise.in_place_variant(op), elementwise.out_variant(op)
    wrong = []
    for dtype in DTYPES:
        for arguments in calls(op, dtype, "cpu"):

            def run(form, arguments=arguments):
                own = {k: recomputed(v) if isinstance(v, torch.Tensor) else v for k, v in arguments.items()}
                return invoke(form, {**own, "out": recomputed(invoke(op, own))} if form is out else own)

            for form in filter(None, (op, in_place, out)):
                if not raised(lambda form=form: run(form)):
                    with eagerlayout.enable():
                        got = run(form)
                    if raised(lambda got=got, form=form: assert_same(got, run(form), **EXACT)):
                        wrong.append(f"{form} in {dtype}")
    assert not wrong
    assert eagerlayout.stats().replays or op is torch.ops.aten.native_dropout_backward.default


@pytest.mark.parametrize("source", DTYPES, ids=str)
@on_every_backend
def test_casts(source, device):
    x = operand(source, 0, device)
    in_range = x.nan_to_num(0, 0, 0) if source.is_floating_point else x

    def program():
        return [
            (x if dtype.is_floating_point or dtype == torch.bool else in_range).to(dtype) for dtype in DTYPES
        ]

    check(program, expect="launches", tolerance=EXACT, repeats=1)


@pytest.mark.parametrize("left", DTYPES, ids=str)
def test_type_promotion(left, device):
    a = operand(left, 0, device)
    others = [operand(right, 1, device) for right in DTYPES]

    def program():
        return [(a * b, a < b, a * b[3, 5], torch.where(b > 1, a, b)) for b in others], a * 0.1, a * 3, a / 7

    check(program, expect="launches", tolerance=EXACT, repeats=1)


@on_every_backend
def test_narrow_integers_clamped_in_place_by_wider_ones(device):
    x = torch.arange(10, device=device, dtype=torch.uint8)
    bounds = torch.arange(-5, 5, device=device, dtype=torch.int32) * 100 + 7

    def program():
        return (x * 1).clamp_(min=bounds), (x * 1).clamp_(max=bounds), (x * 1).remainder_(bounds)

    check(program, expect={"launches": 3, "fused_ops": 3}, tolerance=EXACT)


@on_every_backend
def test_errors_that_depend_on_a_scalar(device):
    def program():
        half, small = (
            torch.ones(8, 8, device=device).half() * 2,
            torch.ones(8, 8, device=device).to(torch.int8) + 1,
        )
        errors = [
            raised(lambda: half.masked_fill(half > 0, -1e9)),
            raised(lambda: half.clone().fill_(1e9)),
            raised(lambda: small.pow(-1)),
            raised(lambda: small.clamp(max=1000)),
            raised(lambda: small.add_(0.5)),
            raised(lambda: torch.add(small, 1, alpha=0.5)),
            raised(lambda: half + half[:3]),
            raised(lambda: half[:1].expand(8, 8).add_(half)),
        ]
        return errors, half, small > 1000, small + 1000

    check(program, expect="launches", tolerance=EXACT)


def test_default_dtype_is_followed(device):
    counts = torch.arange(64, device=device)

    def program():
        results = [(counts + 1) / 3]
        torch.set_default_dtype(torch.float64)
        try:
            results.append((counts + 1) / 3)
        finally:
            torch.set_default_dtype(torch.float32)
        return results

    check(program, expect="launches", tolerance=EXACT)


def test_the_fallback_writes_over_any_input_that_dies(forced):
    x, shift = torch.randn(64, 256), torch.randn(256)
    with torch.profiler.profile(profile_memory=True) as profile, eagerlayout.enable():
        y = torch.addcmul(shift, x - shift, shift)
    allocated = {event.name: event.cpu_memory_usage for event in profile.events()}
    assert (allocated["eagerlayout::sub"], allocated["eagerlayout::addcmul"]) == (x.nbytes, 0)
    assert torch.equal(y, torch.addcmul(shift, x - shift, shift))
