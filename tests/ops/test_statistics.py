"""Means, variances and norms of awkward data, in each form of kernel and in the replay that stands in."""

import math

import pytest
import torch
import torch.nn.functional as F

import eagerlayout
from eagerlayout.codegen.triton import tuning

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
# The shape on the CPU and on a GPU, the dimension to reduce, and what the kernel's source then holds.
FORMS = {
    "persistent rows": ((16, 100), (512, 100), 1, "r = tl.arange"),
    "longest persistent rows": ((10, 8191), (512, 8191), 1, "r = tl.arange"),
    "looped rows": ((10, 9001), (512, 9001), 1, "start = 0"),
    "split rows": ((10, 16392), (16, 1_000_008), 1, "rt.is_last"),
    "columns": ((100, 48), (100, 4096), 0, "start = 0"),
    "short columns": ((3, 131072), (3, 131072), 0, "lanes = tl.arange(0, 1)"),
    "split columns": ((1203, 16), (400_003, 64), 0, "rt.is_last"),
}
DATA = {
    "centred": torch.randn,
    "large mean": lambda shape: 1e4 + 30 * torch.randn(shape),
    "small spread": lambda shape: 1 + 1e-3 * torch.randn(shape),
    "constant": lambda shape: torch.full(shape, 200.3),
    "outlier first": lambda shape: torch.randn(shape).put_(torch.tensor(0), torch.tensor(3e4)),
}


@pytest.fixture(params=["triton", "cpp", "replay"])
def fused(request, device, monkeypatch):
    """Runs a program in a block, and asserts that all of it was fused. `form` is text in a Triton kernel."""
    replays, in_cpp = request.param == "replay", request.param == "cpp"
    if request.param != "triton":
        if device == "cuda":
            pytest.skip("a forced GPU always runs Triton kernels")
        monkeypatch.delenv("TRITON_INTERPRET")
    if in_cpp:
        request.getfixturevalue("cpu_kernels")

    def run(program, form=""):
        eagerlayout.reset_stats()
        with eagerlayout.explain() as report, eagerlayout.enable():
            results = program()
        stats = eagerlayout.stats()
        assert (bool(stats.launches), bool(stats.replays)) == (not replays, replays), stats
        assert replays or any(
            "_var" in name and (in_cpp or form in text) for name, text in report.kernels.items()
        )
        return results

    return run


def levels(dtype, count):
    """Values whose multiples round, from the least normal one to the largest."""
    info = torch.finfo(dtype)
    edges = [0.1, 0.7, 1 / 255, 37.3, 1234.567, -9999.9, 0, 1.37 * info.tiny, info.max / 3001, info.min]
    return torch.cat([torch.tensor(edges, dtype=torch.float64), torch.randn(count) * 300])[:count].to(dtype)


def float32_welford(x, dim):
    """Eager's `var_mean` on a GPU. On the CPU that works in float64, so layer norm's moments stand in."""
    if x.is_cuda:
        return torch.var_mean(x, dim, correction=0)
    _, mean, rstd = torch.native_layer_norm(x.movedim(dim, 1).float(), [x.size(dim)], None, None, 0)
    return rstd.flatten().double().pow(-2).to(x.dtype), mean.flatten().to(x.dtype)


def assert_accurate(got, stock, truth, label):
    """Within four times eager's error, plus the result's rounding and two more in float32's sums."""

    def size(values):
        return values.double().square().mean().sqrt().item()

    for position, (mine, eager, exact) in enumerate(zip(got, stock, truth, strict=True)):
        assert mine.dtype == eager.dtype
        rounding = (torch.finfo(mine.dtype).eps + 2 * torch.finfo(torch.float32).eps) * max(size(exact), 1e-3)
        bound = 4 * size(eager - exact) + rounding
        assert size(mine - exact) <= bound or not math.isfinite(bound), f"{label}, result {position}"


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
def test_constant_data_has_its_own_mean_and_no_variance(form, dtype, device, fused):
    *shapes, dim, text = FORMS[form]
    shape = shapes[device == "cuda"]
    values = levels(dtype, shape[1 - dim]).to(device)
    x = values.unsqueeze(dim).expand(shape).contiguous()
    spread, mean = fused(lambda: torch.std_mean(x, dim), text)
    assert torch.equal(mean, values)
    assert not spread.any()


def test_constant_tensor_has_no_variance(device, fused):
    x = torch.full((768,), 132.03, device=device)
    assert fused(x.var) == 0


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_error_of_mean_and_variance(form, dtype, device, fused):
    *shapes, dim, text = FORMS[form]
    for name, make in DATA.items():
        x = make(shapes[device == "cuda"]).to(device, dtype)
        got = fused(lambda: torch.var_mean(x, dim, correction=0), text)  # noqa: B023
        assert_accurate(got, float32_welford(x, dim), torch.var_mean(x.double(), dim, correction=0), name)


@pytest.mark.parametrize("form", FORMS)
def test_huge_and_infinite_values(form, device, fused):
    *shapes, dim, text = FORMS[form]
    noise = torch.randn(shapes[device == "cuda"], device=device)
    huge, wide, broken = noise * 1e33 + 1e37, noise * 1e15, noise.clone()
    lines = broken.movedim(dim, 1)
    lines[0, 0], lines[1, -1], lines[2, 1] = math.inf, -math.inf, math.nan
    mean, spread, undefined = fused(
        lambda: (torch.var_mean(huge, dim)[1], wide.std(dim), broken.var(dim)), text
    )
    torch.testing.assert_close(mean, huge.double().mean(dim).float(), rtol=1e-6, atol=0)
    torch.testing.assert_close(spread, wide.double().std(dim).float(), rtol=1e-5, atol=0)
    assert undefined[:3].isnan().all()
    assert undefined[3:].isfinite().all()


def test_more_chunks_than_lanes(forced, monkeypatch):
    """The merge takes several iterations, as on a GPU with many multiprocessors."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(tuning, "for_interpreter", lambda *_: tuning.Launch(16, 4, 4, 7))
    x = torch.randn(301, 8) + torch.arange(301).unsqueeze(1) / 10
    x[:, 0] = 0.7
    # No other test has this kernel, which is cached with its launch settings.
    with eagerlayout.enable():
        variance, mean = torch.var_mean(x.neg().neg(), 0)
    assert eagerlayout.stats().launches == 1
    torch.testing.assert_close((variance, mean), torch.var_mean(x, 0), rtol=1e-6, atol=0)
    assert mean[0] == x[0, 0]


def batch_norm(x, weight, bias):
    return F.batch_norm(x, None, None, weight, bias, training=True)


def instance_norm(x, weight, bias):
    return F.instance_norm(x, weight=weight, bias=bias)


def group_norm(x, weight, bias):
    return F.group_norm(x, 2, weight, bias)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[1:], weight, bias)


# The function, its input's shape on the CPU and on a GPU, and whether that is channels-last.
NORMS = {
    "batch": (batch_norm, (3, 6, 10, 10), (12, 6, 100, 100), False),
    "batch, channels-last": (batch_norm, (3, 6, 10, 10), (12, 24, 100, 100), True),
    "instance": (instance_norm, (3, 6, 10, 10), (4, 6, 60, 60), False),
    "group": (group_norm, (3, 6, 10, 10), (4, 6, 130, 130), False),
    "layer": (layer_norm, (12, 100), (256, 768), False),
    "layer, looped": (layer_norm, (2, 9001), (64, 9001), False),
}


def operands(name, make, dtype, device):
    norm, *shapes, channels_last = NORMS[name]
    x = make(shapes[device == "cuda"]).to(device, dtype)
    x = x.contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
    weight, bias = (torch.rand(2, x.size(1), device=device) + 0.5).unbind()
    return [x, *(each.to(torch.float32 if norm is batch_norm else dtype) for each in (weight, bias))]


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_constant_data_normalises_to_the_bias(name, dtype, device, fused):
    x, weight, bias = operands(name, lambda shape: torch.full(shape, -1234.567), dtype, device)
    y = fused(lambda: NORMS[name][0](x, weight, bias))
    assert torch.equal(y.movedim(1, -1), bias.to(dtype).expand_as(y.movedim(1, -1)))


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_error_of_both_passes(name, dtype, device, fused):
    def both_passes(upstream, *inputs):
        leaves = [each.detach().requires_grad_() for each in inputs]
        y = NORMS[name][0](*leaves)
        return y.detach(), *torch.autograd.grad(y, leaves, upstream)

    for label, make in DATA.items():
        inputs = operands(name, make, dtype, device)
        inputs.insert(0, (1 + 0.1 * torch.randn_like(inputs[0])) / 64)
        got = fused(lambda: both_passes(*inputs))  # noqa: B023
        assert_accurate(got, both_passes(*inputs), both_passes(*(each.double() for each in inputs)), label)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_running_mean_normalises_to_the_bias_in_eval_mode(dtype, device):
    mean = levels(dtype, 6).to(device)
    x = mean.view(6, 1, 1).repeat(3, 1, 10, 10)
    running = mean.float(), torch.zeros(6, device=device)
    weight, bias = (torch.rand(2, 6, device=device) + 0.5).unbind()
    with eagerlayout.enable():
        y = F.batch_norm(x, *running, weight, bias)
    assert eagerlayout.stats().launches == 1
    assert torch.equal(y, bias.to(dtype).view(6, 1, 1).expand_as(y))


@pytest.mark.parametrize(("scale", "overflows"), [(1.0, False), (3e37, True)])
def test_the_fallback_finds_a_norms_moments_once(forced, scale, overflows):
    x = (1 + torch.rand(6, 4, 50)) * scale
    mean, variance = torch.zeros(4), torch.ones(4)
    with torch.profiler.profile() as profile, eagerlayout.enable():
        F.batch_norm(x, mean, variance, training=True, momentum=1.0)
    names = [event.name for event in profile.events()]
    assert (names.count("eagerlayout::moments"), names.count("eagerlayout::var_mean")) == (1, overflows)
    torch.testing.assert_close(mean, x.double().mean((0, 2)).float())
