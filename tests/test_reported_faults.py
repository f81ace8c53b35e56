"""Small programs of the kinds that other layout, fusion and folding passes are reported to get wrong."""

import copy
import io
import pickle

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.networks import eval_norm
from tests.raw_memory import read_floats
from tests.support import CLOSE, EXACT, HALF, check, raised

REPEATS = 3


def same_as_eager(expect, tolerance=None):
    """Turns a program, which takes a device and returns what it saw, into a test."""

    def decorate(program):
        def test(device):
            check(lambda: program(device), expect=expect, tolerance=tolerance)

        return test

    return decorate


def _layout(t):
    return tuple(t.stride()), t.is_contiguous(), t.is_contiguous(memory_format=torch.channels_last)


@same_as_eager("hidden_convs", CLOSE)
def test_flatten_view_after_conv_stack(device):
    """A conv stack's output flattens with .view and shares memory with that view;
    a .view that its strides do not allow raises."""
    convs = [nn.Conv2d(c, 32, 3).to(device) for c in (9, 32, 32)]
    head = nn.Linear(32 * 18 * 18, 10).to(device)
    results = []
    with torch.no_grad():
        for _ in range(REPEATS):
            h = torch.randn(2, 9, 24, 24, device=device)
            for conv in convs:
                h = torch.relu(conv(h))
            before = _layout(h)
            refused = raised(lambda h=h: h.permute(0, 2, 3, 1).view(-1, 32))
            flat = h.view(h.size(0), -1)
            scores = head(flat)
            flat[:, 100:400] = -1.0
            results.append((before, refused, scores, flat, h))
    return results


@same_as_eager("hidden_convs", {"rtol": 1e-3, "atol": 1e-3})
def test_conv_gradient_strides(device):
    """Conv gradients have eager's strides in autograd.grad, in tensor hooks and in .grad."""
    x = torch.randn(2, 16, 20, 20, device=device, requires_grad=True)
    first = nn.Conv2d(16, 32, 3, stride=2, padding=2).to(device)
    second = nn.Conv2d(32, 32, 1).to(device)
    leaves = [x, *first.parameters(), *second.parameters()]
    in_hook = []

    def forward():
        mid = first(x)
        mid.register_hook(lambda g: in_hook.append((_layout(g), g.view(2, -1).clone())))
        return second(torch.tanh(mid))

    y = forward()
    upstream = torch.randn(y.shape, device=device)
    direct = torch.autograd.grad(y, leaves, upstream)
    for _ in range(2):
        forward().backward(upstream)
    return direct, [t.stride() for t in direct], [t.grad for t in leaves], in_hook


@same_as_eager("hidden_convs", CLOSE)
def test_single_channel_conv(device):
    """With one input or output channel, each mix of input and weight memory formats
    gives eager's values and strides."""
    formats = (torch.contiguous_format, torch.channels_last)
    grey = torch.randn(2, 1, 24, 24, device=device)
    widen = torch.randn(32, 1, 3, 3, device=device) / 3
    narrow = torch.randn(1, 32, 3, 3, device=device) / 17
    results = []
    with torch.no_grad():
        for x_format in formats:
            for w_format in formats:
                x = grey.to(memory_format=x_format)
                wide = F.conv2d(x, widen.to(memory_format=w_format), padding=1).relu()
                thin = F.conv2d(wide, narrow, padding=1) * 0.5 + x
                again = F.conv2d(thin, widen, padding=1)
                results.append((_layout(x), _layout(wide), _layout(thin), wide, thin, again))
    return results


@same_as_eager("hidden_convs", CLOSE)
def test_empty_batch_between_full_batches(device):
    """A batch of zero images passes through conv, norm and pooling, forward and backward,
    and leaves later batches unaffected."""
    results = []
    for w_format in (torch.contiguous_format, torch.channels_last):
        conv = nn.Conv2d(16, 32, 3).to(device, memory_format=w_format)
        net = nn.Sequential(conv, eval_norm(device, channels=32), nn.SiLU(), nn.MaxPool2d(2))
        with torch.no_grad():
            for n in (2, 2, 0, 2):
                y = net(torch.randn(n, 16, 18, 22, device=device)) * 2 + 1
                results.append((y, _layout(y), y.sum(0), raised(lambda y=y, n=n: y.view(n, -1))))
        none = torch.randn(0, 16, 18, 22, device=device, requires_grad=True)
        conv(none).tanh().sum().backward()
        results.append((none.grad, conv.weight.grad, conv.bias.grad))
    return results


@same_as_eager("folds", CLOSE)
def test_grouped_transposed_conv_then_norm(device):
    """Batch norm and a per-channel scale after a 1d, 2d or 3d transposed conv act on its
    output channels, for any group count and also when in and out widths are equal."""
    kinds = (
        (nn.ConvTranspose1d, nn.BatchNorm1d, (64,)),
        (nn.ConvTranspose2d, nn.BatchNorm2d, (16, 16)),
        (nn.ConvTranspose3d, nn.BatchNorm3d, (3, 6, 6)),
    )
    results = []
    with torch.no_grad():
        for conv_kind, norm_kind, extent in kinds:
            for width, groups in ((16, 1), (32, 4), (16, 16)):
                up = conv_kind(16, width, 3, 2, 1, output_padding=1, groups=groups).to(device)
                norm = eval_norm(device, channels=width, kind=norm_kind)
                gain = torch.rand(width, *[1] * len(extent), device=device) + 0.5
                for _ in range(REPEATS):
                    y = norm(up(torch.randn(2, 16, *extent, device=device))) * gain
                    results.append(y)
    return results


@same_as_eager("folds", CLOSE)
def test_shared_conv_with_different_epilogues(device):
    """One conv serves a normalised branch, a bare branch and a branch with another norm;
    no branch affects another, and the parameters stay as they were."""
    conv = nn.Conv2d(16, 32, 3, padding=1).to(device)
    left, right = eval_norm(device, channels=32), eval_norm(device, channels=32)
    results = []
    with torch.no_grad():
        for _ in range(REPEATS):
            a, b, c = torch.randn(3, 2, 16, 16, 16, device=device)
            results.append((left(conv(a)), conv(b), right(conv(c)), conv(a) + left(conv(b))))
    return results, conv.weight.detach(), conv.bias.detach()


@same_as_eager("folds", CLOSE)
def test_constant_on_the_left_of_conv(device):
    """Operand order, alpha and rounding mode hold when a constant meets a conv output."""
    conv = nn.Conv2d(16, 32, 3, padding=1).to(device)
    k = torch.rand(32, 1, 1, device=device) + 1.0
    results = []
    with torch.no_grad():
        conv.bias.add_(6.0)  # outputs stay within (2, 10): safe to divide by
        for _ in range(REPEATS):
            x = torch.randn(2, 16, 16, 16, device=device)
            results.append(
                {
                    "k / y": k / conv(x),
                    "y / k": conv(x) / k,
                    "2 / y": 2.0 / conv(x),
                    "k - y": k - conv(x),
                    "1 - y": 1 - conv(x),
                    "y + a*k": torch.add(conv(x), k, alpha=0.25),
                    "k + a*y": torch.add(k, conv(x), alpha=-3),
                    "k - a*y": torch.sub(k, conv(x), alpha=0.5),
                    "floor": torch.div(conv(x), -16.0, rounding_mode="floor"),
                }
            )
    return results


@same_as_eager("folds", CLOSE)
def test_inference_follows_state_changes(device):
    """Inference uses the current state after load_state_dict (copying or assigning), an
    optimiser step, a training-mode pass, a .data edit and a new eps."""

    def build():
        return nn.Sequential(
            nn.Conv2d(16, 32, 3, padding=1).to(device), eval_norm(device, channels=32), nn.Tanh()
        )

    net = build()
    x = torch.randn(2, 16, 16, 16, device=device)
    results = {}

    def infer(label):
        net.eval()
        with torch.no_grad():
            results[label] = [net(x) for _ in range(REPEATS)]

    infer("fresh")
    net.load_state_dict(build().state_dict())
    infer("copied")
    net.load_state_dict(build().state_dict(), assign=True)
    infer("assigned")
    net(x).square().mean().backward()
    torch.optim.SGD(net.parameters(), lr=2.0).step()
    infer("stepped")
    with torch.no_grad():
        net.train()(x * 3 + 1)
    infer("new statistics")
    net[0].weight.data.neg_()
    infer("edited")
    net[1].eps = 0.5
    infer("new eps")
    return results


@same_as_eager("folds", HALF)
def test_autocast_conv_with_float_norm(device):
    """Under bfloat16 autocast, a bias-free conv followed by float32 norm or float32
    constants yields eager's dtypes, and the same modules still work outside autocast."""
    conv = nn.Conv2d(16, 32, 3, padding=1, bias=False).to(device)
    norm, act = eval_norm(device, channels=32), nn.PReLU(32).to(device)
    gain = torch.rand(32, 1, 1, device=device) + 0.5
    x = torch.randn(2, 16, 16, 16, device=device)
    results = []
    with torch.no_grad():
        for _ in range(REPEATS):
            with torch.autocast(torch.device(device).type, dtype=torch.bfloat16):
                results.append((act(norm(conv(x))), conv(x) * gain, conv(x) * gain[0, 0, 0] + 0.5))
            results.append(act(norm(conv(x))))
    return results


@same_as_eager("fused_ops")
def test_zero_dim_operand_promotion(device):
    """A 0-dim tensor widens the result only across dtype categories; a one-element 1-dim
    tensor always takes part in promotion."""
    x = torch.randn(4, 32, 16, 16, device=device, requires_grad=True)
    counts = torch.randint(-50, 50, x.shape, device=device, dtype=torch.int32)
    wide = torch.tensor(1.75, dtype=torch.float64, device=device)
    host = torch.tensor(0.5, dtype=torch.float64)
    three = torch.tensor(3, device=device)
    y = ((x / wide) + host) * three
    (grad,) = torch.autograd.grad(y.sum(), x)
    plain = x.detach()
    return {
        "float32": y.detach(),
        "grad": grad,
        "one element": (plain * 2 + 1) / wide.view(1),
        "int with int": (counts + three) * three - 1,
        "int with float": (counts + 1) * wide - 2,
        "half": (counts.half() * host + three).abs(),
        "bool": ((counts > 0) + (counts > 10)) * three,
        "all 0-dim": (three * wide + host).neg(),
    }


@same_as_eager("fused_ops", EXACT)
def test_nan_through_min_max_clamp(device):
    """NaN in either operand survives maximum, minimum, clamp and relu, while fmax and fmin
    drop it; a float bound promotes an integer tensor."""
    results = []
    for dtype in (torch.float32, torch.float16):
        a, b = (torch.randint(-16, 17, (2, 3, 17, 19, 21), device=device) / 4).to(dtype)
        a.view(-1)[::7] = float("nan")
        b.view(-1)[::5] = float("nan")
        a.view(-1)[1::31] = float("inf")
        results.append(
            (
                torch.maximum(a * 2, b + 1) - 1,
                torch.minimum(b + 1, a * 2) - 1,
                torch.fmax(a * 2, b + 1) - 1,
                torch.fmin(a * 2, b + 1) - 1,
                (a + b).clamp(min=0.5) * 2,
                (a - 1).clamp(-1, 2) * 2,
                (a * 2).clamp(2, -1) + 1,
                (a * 2).clamp(min=b - 1, max=b + 1),
                torch.relu(a - b) * 0,
                F.relu6(a * 2) + 1,
            )
        )
    ints = torch.randint(-4, 5, (64, 256), device=device)
    return results, (ints * 2).clamp(min=0.5) + 1


@same_as_eager("fused_ops", EXACT)
def test_floor_division_and_remainder_signs(device):
    """// and % round towards minus infinity, trunc and fmod towards zero, for every mix of
    signs; where integer division by zero raises, it raises at that line."""
    a = torch.randint(-500, 500, (64, 257), device=device)
    b = torch.randint(1, 12, a.shape, device=device) * (torch.randint(0, 2, a.shape, device=device) * 2 - 1)

    def family(p, q):
        return (
            (p + 1) // q - 1,
            (p + 1) % q * 2,
            torch.fmod(p + 1, q) * 2,
            torch.div(p + 1, q, rounding_mode="trunc") - 1,
        )

    return {
        "int64": family(a, b),
        "int64, large": family(a + 2**60, b),
        "int32, scalar": family(a.int(), -7),
        "float32": family(a.float(), b.float() * 0.4),
        "by zero": raised(lambda: (a + 1) // (b - b) * 2),
    }


@same_as_eager("fused_ops")
def test_scaled_scores_cancel_exactly(device):
    """A rounded product minus that same rounded product is zero, so a hand-written softmax
    of huge scores stays finite and sums to one."""
    scores = torch.randn(8, 64, 64, device=device) * 30
    scale = torch.full((1,), 1.2345e7, device=device)
    scaled = scores * scale
    weights = (scaled - scaled.amax(-1, keepdim=True)).exp()
    probs = weights / weights.sum(-1, keepdim=True)
    stored = (scores * scores).roll(1).roll(-1)
    return weights.amax(-1), probs, probs.sum(-1), (scores * scores - stored).sqrt() + 1


@same_as_eager("fused_ops", EXACT)
def test_half_overflow_inside_a_chain(device):
    """A float16 intermediate overflows, underflows and rounds at the op that produces it,
    even when a later op would bring the value back into range."""
    x = torch.randint(-400, 401, (4, 32, 16, 16), device=device).half()
    fine = torch.randn(x.shape, device=device) * 40000
    square = x * x
    return {
        "widened": (x * 256).float() + 1,
        "scaled back": (x * 256) * 0.00390625 - x,
        "scrubbed": torch.where(square.isinf(), -1.0, square) * 0.5,
        "underflow": ((x * 2.0**-14) * 2.0**-14).float() * 2.0**28,
        "round trip": (fine * 2).half().float() - fine * 2,
    }


@same_as_eager("fused_ops", EXACT)
def test_updates_through_overlapping_views(device):
    """Reads and writes through a base, its slices and out= happen in program order, and
    partly overlapping operands of an in-place op raise."""
    base = torch.randint(-20, 20, (8, 32, 16, 16), device=device).float()
    front, middle = base[:4], base[2:6]
    early = (base * 2 + 1).abs()
    base.add_(1)
    between = (middle - 3).relu() * 2
    front.mul_(2)
    middle.sub_(5).neg_()
    late = (front + middle) * 0.5 - 1
    target = base[4:, ::2]
    returned = torch.add(early[:4, :16] * 2, 1, out=target)
    base[1:] = base[:-1] * 1
    refused = raised(lambda: base[1:].add_(base[:-1]))
    unchanged = base + 0
    unchanged.zero_()
    return early, between, late, base, front, middle, returned is target, refused


@same_as_eager("hidden_convs", {"rtol": 1e-3, "atol": 1e-3})
def test_checkpointed_dropout_after_conv(device):
    """Dropout after a conv draws eager's mask, recomputation under either checkpoint
    flavour draws it again, and the generator ends where eager leaves it."""
    first = nn.Conv2d(16, 32, 3, padding=1).to(device)
    second = nn.Conv2d(32, 16, 3, padding=1).to(device)
    results = []
    for reentrant in (False, True):
        dropped = []

        def block(t, dropped=dropped):
            h = F.dropout(torch.sigmoid(first(t)) + 0.5, 0.3)
            dropped.append(h.detach() == 0)
            return F.dropout2d(second(h), 0.25).tanh()

        x = torch.randn(2, 16, 16, 16, device=device, requires_grad=True)
        y = checkpoint(block, x, use_reentrant=reentrant)
        midway = torch.rand(8, device=device)
        first.zero_grad()
        y.square().sum().backward()
        results.append((y.detach(), dropped, midway, x.grad, first.weight.grad, torch.rand(8, device=device)))
    return results


class _Tagged(torch.Tensor):
    pass


@same_as_eager("fused_ops", {"rtol": 1e-5, "atol": 1e-5})
def test_as_subclass_keeps_history(device):
    """as_subclass on an op's result gives the subclass, shares memory and keeps the
    autograd history."""
    x = torch.randn(2, 32, 16, 16, device=device, requires_grad=True)
    tagged = (x * 2 + 1).as_subclass(_Tagged)
    y = (tagged.sin() * 3).sum()
    y.backward()
    source = (x.detach() * 3 - 1).abs()
    twin = source.as_subclass(_Tagged)
    twin[0].zero_()
    return type(tagged).__name__, type(y).__name__, type(twin + 1).__name__, x.grad, source


def _when_positive(t):
    return (t * 2 + 1).tanh()


def _otherwise(t):
    return (t - 1).abs() * 0.5


@same_as_eager("fused_ops")
def test_cond_selects_a_branch(device):
    """torch.cond with a tensor predicate runs the chosen branch."""
    x = torch.randn(2, 16, 16, 16, device=device)
    results = []
    for shift in (1.0, -1.0):
        t = x * 0.5 + shift
        results.append(torch.cond(t.mean() > 0, _when_positive, _otherwise, (t,)) + 1)
    return results


def _memory_of(t):
    return read_floats(t.data_ptr(), t.numel(), t.device)


@same_as_eager("folds", CLOSE)
def test_memory_matches_reported_strides(device):
    """Code that reads a result through data_ptr, its storage or numpy finds the finished
    values, in the order that the strides describe."""
    conv = nn.Conv2d(16, 32, 3, padding=1).to(device)
    results = []
    with torch.no_grad():
        for _ in range(REPEATS):
            x = torch.randn(2, 16, 16, 20, device=device)
            a, b, c = (torch.relu(conv(x) * 2 + shift) for shift in (0.1, 0.2, 0.3))
            d = (x * 3 - 1).sin()
            by_pointer = _memory_of(a), _memory_of(d)
            by_storage = torch.empty(0, device=device).set_(b.untyped_storage()).clone()
            array = c.cpu().numpy()
            by_numpy = torch.from_numpy(array.ravel(order="K").copy())
            results.append((a.stride(), by_pointer, by_storage, array.strides, by_numpy))
    return results


@same_as_eager("folds", CLOSE)
def test_deepcopy_and_pickle_of_results(device):
    """deepcopy, pickle and torch.save reproduce values and strides; deepcopy and torch.save
    keep a view tied to its base; a copied model is independent of the original."""
    net = nn.Sequential(nn.Conv2d(16, 32, 3, padding=1).to(device), eval_norm(device, channels=32), nn.ReLU())
    x = torch.randn(2, 16, 16, 16, device=device)

    def saved_and_loaded(obj):
        file = io.BytesIO()
        torch.save(obj, file)
        file.seek(0)
        return torch.load(file)

    results = []
    with torch.no_grad():
        for duplicate in (copy.deepcopy, saved_and_loaded, lambda obj: pickle.loads(pickle.dumps(obj))):
            y = net(x) * 2 - 1
            whole, part = duplicate((y, y[:, 4:12]))
            part.fill_(7.0)
            results.append((type(whole).__name__, part.storage_offset(), whole, part, y))
        twin = copy.deepcopy(net)
        twin[0].weight.mul_(-1)
        return results, twin(x), net(x)
