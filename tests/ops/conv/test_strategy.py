"""`conv_route` names torch's backend and our layout, and the convolution then runs as it said."""

import contextlib
from typing import NamedTuple

import pytest
import torch
from torch.profiler import ProfilerActivity

import eagerlayout
from eagerlayout.config.settings import Settings
from eagerlayout.ops.conv import strategy
from tests.ops.conv.described import cudnn_convolution
from tests.support import HALF, LOOSE, check, raised, state_of

gpu = pytest.mark.gpu
DEVICES = ["cpu", pytest.param("cuda", marks=gpu)]
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")

KINDS = {
    "dense": {},
    "pointwise": {"taps": 1},
    "strided": {"stride": 2},
    "grouped": {"groups": 2},
    "depthwise": {"groups": 8},
    "dilated": {"dilation": 2},
    "transposed": {"transposed": True, "stride": 2, "output_padding": 1},
    "grouped transposed": {"transposed": True, "groups": 2},
}


class Call(NamedTuple):
    """The arguments of `torch.convolution`."""

    input: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor
    stride: list
    padding: list
    dilation: list
    transposed: bool
    output_padding: list
    groups: int

    def strategy(self):
        return eagerlayout.conv_route(*self)

    def train(self):
        output = torch.convolution(*self)
        gradient = torch.randint(-1, 2, output.shape).to(output)
        return output, torch.autograd.grad(output, self[:3], gradient)

    def infer(self):
        with torch.no_grad():
            return torch.convolution(*self).relu()


def make_call(device="cpu", dtype=torch.float32, dims=2, *, batch=2, size=6, taps=3, groups=1, **options):
    """Small whole numbers, whose sums are the same in any order and nearly any precision."""
    shapes = [batch, 8, *[size] * dims], [8, 8 // groups, *[taps] * dims], [8]
    tensors = [torch.randint(-1, 2, shape).to(device, dtype).requires_grad_() for shape in shapes]
    defaults = {"stride": 1, "padding": taps // 2, "dilation": 1, "output_padding": 0}
    lists = {name: [options.get(name, value)] * dims for name, value in defaults.items()}
    return Call(*tensors, transposed=options.get("transposed", False), groups=groups, **lists)


def check_strategy(call):
    """Whatever the strategy is, the runtime takes it, and gives eager's results."""
    chosen = call.strategy()
    assert chosen.layout in ("eager", "channels_last") and chosen.reason
    hides = chosen.layout == "channels_last"
    tolerance = HALF if call.input.itemsize == 2 else LOOSE
    check(call.train, expect={"hidden_convs": 2 * hides}, tolerance=tolerance)
    check(call.infer, expect={"hidden_convs": 1 * hides}, tolerance=tolerance)
    return chosen


@contextlib.contextmanager
def switched_off(*names):
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        for name in names:
            if name == "nnpack":
                stack.enter_context(torch.backends.nnpack.flags(enabled=False))
            else:
                patch.setattr(getattr(torch.backends, name), "enabled", False)
        yield


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_can_be_hidden(forced, where, dtype, dims, kind, request):
    if dtype != torch.float32:
        request.getfixturevalue("without_onednn")
    chosen = check_strategy(make_call(where, dtype, dims, **KINDS[kind]))
    assert chosen.layout == ("eager" if chosen.backend == "CudaDepthwise3d" else "channels_last")


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("dims", "size"), [(1, 4), (1, 1100), (2, 4), (2, 34), (3, 11)])
@pytest.mark.parametrize("kind", ["dense", "depthwise", "transposed"])
def test_thresholds_choose_as_reported(where, dtype, dims, size, kind, request):
    if dtype != torch.float32:
        request.getfixturevalue("without_onednn")
    check_strategy(make_call(where, dtype, dims, size=size, **KINDS[kind]))


@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        ("channels_last", {}),
        ("channels_last", {"groups": 192}),
        ("channels_last", {"groups": 6}),
        ("channels_last", {"groups": 8}),
        ("eager", {"groups": 8, "deterministic": 1}),
        ("eager", {"groups": 96}),
        ("eager", {"groups": 48, "taps": 41}),
        ("eager", {"groups": 8, "dtype": torch.float32}),
        ("channels_last", {"groups": 6, "taps": 49}),
        ("eager", {"groups": 6, "taps": 49, "dtype": torch.float32}),
        ("eager", {"groups": 192, "dilated": 1}),
        ("eager", {"groups": 192, "out_channels": 384}),
        ("channels_last", {"groups": 192, "taps": 49}),
        ("eager", {"groups": 192, "taps": 49, "dtype": torch.float32}),
        ("channels_last", {"groups": 192, "taps": 49, "dtype": torch.float32, "trains": 0}),
        ("eager", {"out_channels": 3, "dtype": torch.float32}),
        ("eager", {"in_channels": 3, "taps": 256, "stride": 256, "dtype": torch.float32}),
        ("eager", {"dtype": torch.float32, "tf32": 0}),
        ("eager", {"dtype": torch.float32, "elements": 1024}),
    ],
    ids=str,
)
def test_cudnn_strategies_follow_the_sweep(monkeypatch, layout, changes):
    monkeypatch.setattr(strategy, "suits_triton", lambda _: True)
    assert strategy.choose(cudnn_convolution(**changes), Settings()).layout == layout


@pytest.mark.parametrize(
    ("changes", "needed"),
    [
        ({"groups": 6}, False),
        ({"groups": 8}, True),
        ({"groups": 32}, False),
        ({"groups": 6, "taps": 41}, True),
        ({"groups": 12, "taps": 41}, False),
        ({"groups": 12, "taps": 41, "out_channels": 384}, True),
        ({"groups": 6, "out_channels": 384}, True),
        ({"groups": 24, "out_channels": 384}, False),
    ],
    ids=str,
)
def test_groups_that_cudnn_runs_slowly_get_our_kernel(changes, needed):
    assert cudnn_convolution(**changes).needs_triton_for_groups == needed


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize(("padding", "products"), [(0, 4), (1, 0)])
def test_an_unpadded_pointwise_convolution_is_a_matmul(
    forced, without_onednn, where, dims, padding, products
):
    call = make_call(where, torch.bfloat16, dims, taps=1, padding=padding)
    check_strategy(call)
    # With fusion, a kernel of our own would run some of them. A queued call's inner rows are not recorded.
    with (
        eagerlayout.enable(fusion=False, launch_thread=False),
        torch.profiler.profile(activities=[ProfilerActivity.CPU]) as profile,
    ):
        call.train(), torch.convolution(*call)
    assert sum(event.name == "eagerlayout::convolution_as_matmul" for event in profile.events()) == products


def test_a_nan_beside_padding_spreads_as_in_eagers_channels_last_kernel(forced):
    """In an image one pixel wide the side taps meet only padding, which a kernel may skip or multiply."""
    x, weight, grad = torch.randn(3, 8, 4, 1), torch.randn(2, 4, 3, 3), torch.randn(3, 2, 4, 1)
    grad[:, 1] = float("nan")

    def weight_gradient(x):
        leaf = weight.detach().requires_grad_()
        return torch.autograd.grad(torch.conv2d(x, leaf, padding=1, groups=2), leaf, grad)[0]

    want = weight_gradient(x.contiguous(memory_format=torch.channels_last))
    with eagerlayout.enable():
        got = weight_gradient(x)
    assert eagerlayout.stats().hidden_convs == 2
    assert got[0].isfinite().all() and got[1, :, :, 1].isnan().all()
    torch.testing.assert_close(got, want, equal_nan=True)


def backend(name, device, off=(), marks=(), **options):
    marks = [*marks, gpu] if device == "cuda" else marks
    return pytest.param(name, device, off, options, marks=marks, id=f"{name}-{device}")


@pytest.mark.parametrize(
    ("name", "where", "off", "options"),
    [
        backend("Mkldnn", "cpu", marks=[needs_onednn]),
        backend("MkldnnTranspose", "cpu", marks=[needs_onednn], transposed=True),
        backend("Slow2d", "cpu", ["mkldnn"]),
        backend("Slow3d", "cpu", ["mkldnn"], dims=3),
        backend("Cudnn", "cuda"),
        backend("CudnnTranspose", "cuda", transposed=True),
        backend("CudaDepthwise2d", "cuda", ["cudnn"], groups=8),
        backend("Slow2d", "cuda", ["cudnn"]),
        *(
            backend(f"Slow{kind}{dims}d", where, ["mkldnn", "cudnn"], dims=dims, **options)
            for kind, options in (("Dilated", {"dilation": 2}), ("Transpose", {"transposed": True}))
            for dims in (2, 3)
            for where in ("cpu", "cuda")
        ),
    ],
)
def test_each_backend(forced, name, where, off, options):
    with switched_off(*off):
        assert check_strategy(make_call(where, **options))[:2] == (name, "channels_last")


def test_the_depthwise_3d_kernel_keeps_eagers_layout_even_when_forced():
    conv = cudnn_convolution(backend="CudaDepthwise3d", dims=3, groups=192)
    assert strategy.choose(conv, Settings(force=True)).layout == "eager"
    flat = cudnn_convolution(backend="CudaDepthwise2d", groups=192)
    assert strategy.choose(flat, Settings(force=True)).layout == "channels_last"


@gpu
def test_a_depthwise_3d_convolution_without_cudnn_stays_as_eager(forced):
    with switched_off("cudnn"):
        assert check_strategy(make_call("cuda", dims=3, groups=8))[:2] == ("CudaDepthwise3d", "eager")


@pytest.mark.parametrize("where", DEVICES)
def test_an_empty_input_stays_as_eager(forced, where):
    assert check_strategy(make_call(where, batch=0))[:2] == ("Empty", "eager")


@pytest.mark.skipif(not torch.backends.nnpack.is_available(), reason="needs NNPACK")
def test_a_backend_without_a_rule_stays_as_eager(forced):
    call = make_call(batch=16)
    with switched_off("mkldnn"):
        assert check_strategy(call)[:2] == ("NnpackSpatial", "eager")
    with switched_off("mkldnn", "nnpack"):
        assert check_strategy(call)[:2] == ("Slow2d", "channels_last")


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("operand", ["input", "weight"])
def test_a_channels_last_program_needs_no_hiding(forced, where, operand):
    call = make_call(where)
    converted = getattr(call, operand).detach().contiguous(memory_format=torch.channels_last)
    assert check_strategy(call._replace(**{operand: converted.requires_grad_()})).layout == "eager"


@needs_onednn
def test_onednn_hides_large_inputs_and_what_follows_them():
    large, small = make_call(size=64), make_call(size=2)
    assert check_strategy(large).layout == "channels_last"
    assert check_strategy(small).layout == "eager"
    with eagerlayout.enable():
        pooled = torch.nn.functional.max_pool2d(torch.convolution(*large), 32)
        assert small._replace(input=pooled).strategy().layout == "channels_last"
        assert state_of(pooled) == "hidden"


@needs_onednn
def test_onednn_leaves_a_weight_that_outweighs_its_input_alone_in_training():
    x, weight = torch.randn(2, 128, 8, 8), torch.randn(128, 128, 3, 3)
    assert eagerlayout.conv_route(x, weight).layout == "channels_last"
    call = make_call()._replace(input=x.requires_grad_(), weight=weight.requires_grad_())
    call = call._replace(bias=torch.zeros(128, requires_grad=True))
    assert call.strategy().layout == "eager"
    check(call.train, expect={"hidden_convs": 0}, tolerance=LOOSE)
    check(call.infer, expect={"hidden_convs": 1}, tolerance=LOOSE)


@needs_onednn
@pytest.mark.parametrize("transposed", [False, True])
def test_a_narrow_strided_pointwise_convolution_trains_in_eagers_layout(forced, transposed):
    call = make_call(size=64, taps=1, stride=2, transposed=transposed)
    call = call._replace(
        input=call.input[:, :3].clone(), weight=call.weight[:3, :3].clone(), bias=call.bias[:3]
    )
    assert call.strategy().layout == "eager"
    check(call.train, expect={"hidden_convs": 0}, tolerance=LOOSE)
    check(call.infer, expect={"hidden_convs": 1}, tolerance=LOOSE)


@pytest.mark.parametrize(
    ("image", "weight", "options"),
    [
        ((3, 40, 33, 33), (80, 2, 3, 3), {"dilation": 2, "groups": 20}),
        ((3, 16, 5, 1), (32, 2, 3, 3), {"stride": 2, "padding": 1, "groups": 8}),
        ((2, 8, 3, 14, 8), (8, 1, 5, 5, 5), {"padding": 2, "groups": 8}),
        ((3, 3, 1, 5, 3), (6, 1, 3, 3, 3), {"padding": 1, "groups": 3}),
    ],
    ids=str,
)
def test_half_precision_avoids_what_onednn_garbles(forced, image, weight, options):
    x, w = (torch.randint(-1, 2, shape).bfloat16().requires_grad_() for shape in (image, weight))
    convolve = torch.conv2d if x.dim() == 4 else torch.conv3d
    if eagerlayout.conv_route(x, w, **options).backend != "Mkldnn":
        pytest.skip("oneDNN has no bfloat16 kernels for this CPU")

    def program():
        y = convolve(x, w, **options)
        with torch.no_grad():
            inferred = convolve(x, w, **options)
        return y, inferred, torch.autograd.grad(y, (x, w), torch.randint_like(y, -1, 2))

    check(program, expect={"hidden_convs": int(x.dim() == 4)}, tolerance=LOOSE)


@needs_onednn
@pytest.mark.parametrize(
    ("image", "weight", "options"),
    [
        ((8, 32, 16, 1), (16, 32, 3, 1), {"stride": 2, "padding": 1, "dilation": 2}),
        ((8, 1, 128, 5), (16, 1, 2, 3), {"stride": (1, 3)}),
    ],
    ids=["dilated", "one channel"],
)
def test_a_strided_convolution_avoids_what_onednn_gets_wrong_on_narrow_images(image, weight, options):
    x, w = (torch.randint(-1, 2, shape).float() for shape in (image, weight))
    check(lambda: torch.conv2d(x, w, **options), expect={"hidden_convs": 0})
    check(lambda: torch.conv2d(x, w, **options | {"stride": 1}), expect={"hidden_convs": 1})


@pytest.mark.parametrize("options", [{"layout": False}, {"exact": True}], ids=str)
def test_the_blocks_options_count(forced, options):
    call = make_call()
    with eagerlayout.enable(**options):
        assert call.strategy().layout == "eager"
    assert call.strategy().layout == "channels_last"
    check(call.train, expect={"hidden_convs": 0}, **options)


def test_conv_route_runs_nothing(forced):
    call = make_call()
    with eagerlayout.enable():
        pending = call.input * 2
        assert call._replace(input=pending).strategy().layout == "channels_last"
        assert state_of(pending) == "pending"
        assert eagerlayout.stats().hidden_convs == 0


def test_one_number_serves_every_dimension():
    call = make_call(size=64, stride=2)
    assert eagerlayout.conv_route(call.input, call.weight, stride=2, padding=[1]) == call.strategy()


@pytest.mark.parametrize("change", [{"groups": 3}, {"stride": [0, 0]}, {"padding": [-1, -1]}], ids=str)
def test_bad_arguments_raise_as_the_convolution_would(forced, change):
    call = make_call()._replace(**change)
    error = raised(call.train)
    assert error is not None
    assert raised(call.strategy) == error
    assert raised(eagerlayout.enable(call.train)) == error


@pytest.mark.parametrize(
    ("where", "owner", "flag"),
    [
        pytest.param("cpu", "mkldnn", "enabled", marks=needs_onednn),
        *(
            pytest.param("cuda", "cudnn", flag, marks=gpu)
            for flag in ("enabled", "allow_tf32", "benchmark", "deterministic")
        ),
    ],
)
def test_a_flag_changed_in_mid_run(monkeypatch, where, owner, flag):
    call, flags = make_call(where, size=128 if where == "cuda" else 32), getattr(torch.backends, owner)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    strategies = []
    with eagerlayout.enable():
        for value in (True, False, True):
            monkeypatch.setattr(flags, flag, value)
            strategies.append(call.strategy())
            eagerlayout.reset_stats()
            call.train()
            assert eagerlayout.stats().hidden_convs == 2 * (strategies[-1].layout == "channels_last")
    assert strategies[0] == strategies[2]
    assert (strategies[0].backend != strategies[1].backend) == (flag == "enabled")


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("kind", ["dense", "depthwise", "dilated", "transposed"])
def test_a_backend_switched_off_before_the_work_is_done(forced, where, kind):
    call = make_call(where, **KINDS[kind])

    def program():
        deferred, output = call.infer(), torch.convolution(*call)
        with switched_off("mkldnn", "cudnn"):
            return deferred.sum().item(), deferred, torch.autograd.grad(output.sum(), call[:3])

    check(program, expect={"hidden_convs": 3}, tolerance=LOOSE)


@pytest.mark.parametrize("options", [{}, {"dilation": 2}, {"transposed": True}], ids=str)
@pytest.mark.parametrize(("strides", "hidden"), [((4, 1, 1, 1), 2), ((4, 1, 2, 2), 0)])
def test_groups_of_one_pixel_whose_slices_look_channels_last(forced, options, strides, hidden):
    x = torch.empty_strided((1, 4, 1, 1), strides, dtype=torch.float64).normal_()
    weight, grad = torch.randn(4, 2, 1, 1).double(), torch.randn(1, 4, 1, 1).double()
    geometry = ([1], [0], [options.get("dilation", 1)], options.get("transposed", False), [0], 2)

    def program():
        grads = torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, [True, True, False])
        return torch.convolution(x, weight, None, *geometry), grads

    check(program, expect={"hidden_convs": hidden})
