"""The strides that a program sees are eager's, whatever the operands' strides and wherever their data is."""

import random

import pytest
import torch
import torch.nn.functional as F

import eagerlayout
from tests.operands import STATES, hidden
from tests.support import assert_same, check, raised, state_of

B, C, H, W = 2, 3, 4, 5
CHANNELS_LAST = (H * W * C, 1, W * C, C)

NAMED_CASES = {
    "permuted operand": (lambda t, new: t + new(H, W, C).permute(2, 0, 1), CHANNELS_LAST),
    "contiguous operand": (lambda t, new: t + new(C, H, W), CHANNELS_LAST),
    "one value a channel": (lambda t, new: t + new(C, 1, 1), CHANNELS_LAST),
    "one plane": (lambda t, new: t + new(H, W), CHANNELS_LAST),
    "contiguous on the left": (lambda t, new: new(C, H, W) + t, (C * H * W, H * W, W, 1)),
}


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("case", NAMED_CASES)
def test_adding_to_channels_last(device, case, state):
    add, strides = NAMED_CASES[case]

    def program():
        t = state(torch.randn(B, C, H, W, device=device).contiguous(memory_format=torch.channels_last))
        result = add(t, lambda *shape: torch.randn(shape, device=device))
        assert result.stride() == strides
        return result.relu()

    check(program, expect="launches")


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (3, 1, 0, 2)], ids=str)
def test_the_operands_are_hidden(forced, order):
    source = torch.randn(B, C, H, W).permute(order)
    with eagerlayout.enable():
        result = hidden(source)
        assert state_of(result) == "hidden"
    assert_same(result, source)


@pytest.mark.xfail(reason="under any dispatch mode, autograd sums gradients out of place", strict=True)
def test_a_sum_of_gradients(forced):
    x = torch.randn(2, 3, 1).mT.requires_grad_()
    gradient = torch.randn(2, 3, 1).mT
    check(lambda: torch.autograd.grad(F.rms_norm(x, [3]), x, gradient), expect="replays")


@pytest.mark.parametrize("pad", [(0, 0), (-1, 0)], ids=str)
def test_a_padding_that_adds_nothing(forced, pad):
    x = torch.randn(1, 3, 4, 1).as_strided((1, 3, 4, 1), (4, 4, 1, 16))
    check(lambda: F.pad(hidden(x), pad), expect="hidden_convs")


class Case(random.Random):
    """Draws one call. The same seed draws the same call, with or without the runtime."""

    device = "cpu"

    def shape(self, low=0):
        rank = self.choice([rank for rank in (0, 1, 2, 3, 3, 4, 4, 4, 4, 5) if rank >= low])
        return [0 if self.random() < 0.015 else self.choice((1, 1, 2, 3, 4)) for _ in range(rank)]

    def broadcastable(self, shape):
        return [1 if self.random() < 0.2 else size for size in shape[self.choice((0, 0, 0, 1, 2, 9)) :]]

    def dtype(self):
        return self.choice([torch.float32] * 6 + [torch.float64, torch.float16, torch.int64, torch.bool])

    def tensor(self, shape, dtype=torch.float32):
        rank, plain = len(shape), list(range(len(shape)))
        order = self.choice([plain, plain[:1] + plain[2:] + plain[1:2], self.sample(plain, rank)])
        cuts = [self.choices(["whole", "step", "inner", "expand"], (20, 1, 1, 1))[0] for _ in shape]
        sizes = [
            {"whole": size, "step": 2 * size, "inner": size + 1, "expand": 1}[cut]
            for size, cut in zip(shape, cuts, strict=True)
        ]
        base = torch.empty_permuted(sizes, order, dtype=dtype, device=self.device)
        base.copy_(torch.randint(-8, 9, sizes) / 2)
        slices = {"step": slice(None, None, 2), "inner": slice(1, None)}
        tensor = self.choice(STATES)(base)[tuple(slices.get(cut, slice(None)) for cut in cuts)].expand(shape)
        if self.random() < 0.25:
            # The stride of a size-1 dimension addresses nothing, yet eager's rules read it.
            pairs = zip(shape, tensor.stride(), strict=True)
            tensor = tensor.as_strided(
                shape, [self.choice((0, 1, 2, 7, 500)) if n == 1 else s for n, s in pairs]
            )
        return tensor

    def memory_format(self, rank):
        special = {4: torch.channels_last, 5: torch.channels_last_3d}.get(rank, torch.contiguous_format)
        return self.choice([special, torch.contiguous_format, torch.preserve_format])

    def call(self, table, **operands):
        text = self.choice(table.split(";")).strip()
        described = {
            k: (v.shape, v.stride(), v.dtype) if torch.is_tensor(v) else v for k, v in operands.items()
        }
        self.description = f"{text} with {described}"
        return eval(text, {"torch": torch, "F": F, "aten": torch.ops.aten, **operands})


def unary(case):
    table = """
        x.relu(); -x; x.abs(); x.sigmoid(); x.tanh(); x.exp(); x.floor(); x.sign(); x * 2; 1 - x; x / 2;
        x > 0; x ** 2; x ** 1; x ** 0; 2 ** x; x % 3; x // 2; x.clamp(-1, 1); x.isnan(); x.logical_not();
        F.silu(x); F.gelu(x); F.relu6(x); F.hardtanh(x); F.hardswish(x); F.hardsigmoid(x); F.leaky_relu(x);
        F.elu(x); F.softplus(x); F.mish(x); F.threshold(x, 1, 2); F.dropout(x); x.reciprocal();
        x.abs().sqrt(); x.round()
    """
    return case.call(table, x=case.tensor(case.shape(), case.dtype()))


def binary(case):
    table = """
        x + y; x + y; x - y; x * y; x / y; x < y; x == y; torch.rsub(x, y); torch.add(x, y, alpha=2);
        torch.maximum(x, y); x.logical_and(y); (x > 0) & (y > 0); torch.where(z > 0, x, y); x.clamp(y, z);
        torch.where(x > 0, y, 0.5); x.masked_fill(y > 0, 1); torch.addcmul(x, y, z); torch.lerp(x, y, 0.5);
        torch.lerp(x, y, z); x.clone().add_(y); x.clone().copy_(y); x.clamp(min=y)
    """
    shape, dtype = case.shape(), case.dtype()
    tensors = [case.tensor(shape, dtype)]
    tensors += [
        case.tensor(case.broadcastable(shape), case.choice([dtype, dtype, case.dtype()])) for _ in "yz"
    ]
    case.shuffle(tensors)
    return case.call(table, **dict(zip("xyz", tensors, strict=True)))


def backward(case):
    table = """
        aten.threshold_backward(g, x, 0); aten.hardtanh_backward(g, x, 0, 1); aten.silu_backward(g, x);
        aten.leaky_relu_backward(g, x, 0.5, False); aten.sigmoid_backward(g, x); aten.tanh_backward(g, x);
        aten.gelu_backward(g, x); aten.hardswish_backward(g, x); aten.hardsigmoid_backward(g, x);
        aten.elu_backward(g, 1, 1, 1, False, x); aten.softplus_backward(g, x, 1, 20);
        aten.mish_backward(g, x); aten.native_dropout_backward(g, x > 0, 2.0);
        aten._softmax_backward_data(g, x, -1, x.dtype); aten._log_softmax_backward_data(g, x, 0, x.dtype);
        aten.select_backward(g, [2, *g.shape], 0, 1)
    """
    shape = case.shape()
    return case.call(table, g=case.tensor(shape), x=case.tensor(shape))


def copies(case):
    table = """
        x.clone(); x.clone(memory_format=format); x.contiguous(); x.contiguous(memory_format=format);
        x.to(dtype); x.to(dtype, memory_format=format); x.to(memory_format=format, copy=True); x.flatten();
        torch.zeros_like(x); torch.ones_like(x, memory_format=format); x.reshape(x.shape[::-1])
    """
    x = case.tensor(case.shape(), case.dtype())
    return x, case.call(table, x=x, dtype=case.dtype(), format=case.memory_format(x.dim()))


def joins(case):
    shape, dtype = case.shape(1), case.dtype()
    dim = case.randrange(len(shape))
    wider = [*shape[:dim], case.choice((0, 1, 1, 2, 3)), *shape[dim + 1 :]]
    pad = [case.choice((0, 0, 1, 2, -1)) for _ in range(2 * case.randint(1, len(shape)))]
    table = """
        torch.cat([x, y], dim); torch.cat([y, x, z], dim); torch.cat([x], dim); torch.cat([x, y] * 3, dim);
        torch.cat([x, z.new_empty(0)], dim); torch.stack([x, z], dim); F.pad(x, pad);
        F.pad(x, pad, value=1)
    """
    x, y, z = (case.tensor(each, dtype) for each in (shape, wider, shape))
    return case.call(table, x=x, y=y, z=z, dim=dim, pad=pad)


def reductions(case):
    table = """
        x.sum(dims, keep); x.mean(dims, keep); x.amax(dims, keep); x.amin(dims, keep); x.sum(); x.mean();
        x.max(); x.var(dims, correction=0, keepdim=keep);
        torch.std_mean(x, dims, correction=0, keepdim=keep); x.softmax(dims[0]); x.log_softmax(dims[0]);
        (x > 0).any(dims, keep); (x > 0).all(dims[0], keep)
    """
    x = case.tensor(case.shape(1), case.dtype())
    return case.call(
        table, x=x, dims=case.sample(range(x.dim()), case.randint(1, x.dim())), keep=case.random() < 0.5
    )


def _with_gradient(case, table, shape, dtype=torch.float64, **operands):
    x = case.tensor(shape, dtype).requires_grad_()
    result = case.call(table, x=x, **operands)
    gradient = case.tensor(list(result.shape), dtype)
    # Eager's own batch norm on the CPU misreads some channels-last gradients with a size-1 dimension.
    if case.device == "cpu" and 1 in shape and case.description.startswith(("F.batch", "F.instance")):
        gradient = gradient.contiguous()
    case.description += f" and a gradient with strides {gradient.stride()}"
    return result, torch.autograd.grad(result, x, gradient)


def norms(case):
    table = """
        F.batch_norm(x, None, None, w, w, training=True); F.batch_norm(x, w, w + 1, w, w);
        F.instance_norm(x); F.group_norm(x, 1, w, w); F.group_norm(x, x.size(1));
        F.layer_norm(x, x.shape[-1:]); F.layer_norm(x, x.shape[1:])
    """
    shape = [max(size, 1) for size in case.shape(2)]
    # It can be a composite that sums gradients: see test_a_sum_of_gradients.
    if 1 not in shape:
        table += "; F.rms_norm(x, x.shape[-1:], eps=1e-5)"
    return _with_gradient(case, table, shape, w=torch.rand(shape[1], dtype=torch.float64, device=case.device))


def spatial(case):
    table = """
        F.max_pool2d(x, 2, ceil_mode=True); F.max_pool3d(x, 2, ceil_mode=True); F.avg_pool2d(x, 1);
        F.avg_pool3d(x, 1); F.adaptive_avg_pool2d(x, 1); F.adaptive_avg_pool2d(x, 2);
        F.adaptive_avg_pool3d(x, 2); F.adaptive_max_pool2d(x, 2); F.adaptive_max_pool3d(x, 2);
        F.interpolate(x, scale_factor=2); F.interpolate(x, size=3, mode='bilinear');
        F.interpolate(x, size=1); F.pad(x, (1, 1, 0, 1), 'replicate'); F.pad(x, (1, 0) * 3, 'replicate');
        F.pad(x, (1, 0, 0, 0), 'reflect'); F.pixel_shuffle(x, 2); F.pixel_unshuffle(x, 2);
        F.pixel_shuffle(x, 1); F.channel_shuffle(x, 2)
    """
    shape = [case.choice((1, 2, 2, 4, 4)) for _ in range(case.choice((3, 4, 4, 4, 5)))]
    # Eager's own channels-last max pooling can lose the CUDA context in float64.
    return _with_gradient(case, table, shape, torch.float64 if case.device == "cpu" else torch.float32)


def convolutions(case):
    dims, dtype = case.choice((1, 2, 2, 3)), case.choice((torch.float32, torch.float64))
    x = case.tensor([case.choice((1, 2, 3)) for _ in range(dims + 2)], dtype).requires_grad_()
    w = case.tensor([x.size(1)] * 2 + [case.choice((1, 3))] * dims, dtype).requires_grad_()
    result = case.call(f"F.conv{dims}d(x, w, padding=1); F.conv_transpose{dims}d(x, w)", x=x, w=w)
    return result, torch.autograd.grad(result, (x, w), case.tensor(list(result.shape), dtype))


FAMILIES = [unary, binary, backward, copies, joins, reductions, norms, spatial, convolutions]


def outcome(family, seed, device):
    case = Case(seed)
    case.device = device
    torch.default_generator.manual_seed(seed)
    if device == "cuda":
        torch.cuda.manual_seed(seed)
    try:
        return case, family(case)
    except (RuntimeError, ValueError, IndexError) as error:
        return case, f"{type(error).__name__}: {str(error).splitlines()[0]}"


def check_seeds(family, seeds, device, **options):
    failures = []
    for seed in seeds:
        case, want = outcome(family, seed, device)
        if device == "cuda":
            assert raised(torch.cuda.synchronize) is None, f"eager failed at seed {seed}: {case.description}"
        with eagerlayout.enable(**options):
            _, got = outcome(family, seed, device)
        try:
            assert isinstance(got, str) == isinstance(want, str), got if isinstance(got, str) else want
            assert_same(got, want, rtol=2e-3, atol=2e-3)
        except AssertionError as error:
            failures.append(f"seed {seed}: {case.description}\n    {str(error).splitlines()[0]}")
    assert not failures, "\n".join([f"{len(failures)} of {len(seeds)} differ", *failures[:8]])
    return eagerlayout.stats()


pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MANY = [
    pytest.param(range(250), id="sample"),
    pytest.param(range(250, 2500), id="many", marks=pytest.mark.slow),
]


@pytest.mark.parametrize("seeds", MANY)
@pytest.mark.parametrize("family", FAMILIES)
def test_with_deferral(forced, family, seeds):
    stats = check_seeds(family, seeds, "cpu")
    assert stats.hidden_convs > 0 and stats.replays > 0


@pytest.mark.parametrize("seeds", MANY)
@pytest.mark.parametrize("family", FAMILIES)
def test_with_hidden_layouts_alone(forced, family, seeds):
    assert check_seeds(family, seeds, "cpu", fusion=False).hidden_convs > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_with_kernels(device, family):
    assert check_seeds(family, range(5000, 5012 if device == "cpu" else 5060), device).launches > 0


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_with_hidden_layouts_alone_on_the_gpu(forced, family):
    assert check_seeds(family, range(600), "cuda", fusion=False).hidden_convs > 0
