"""Expressions that make a new tensor and write none. Each function returns source text."""

import math

import torch

from . import addressing, losses
from .draft import FLOATS, Unsuitable, has_dims, is_float, is_image

_UNARY = """
    {}.relu(); {}.relu(); -{}; {}.abs(); {}.sigmoid(); {}.tanh(); {}.sin(); {}.erf(); {}.square(); {}.floor();
    {}.sign(); F.silu({}); F.gelu({}); F.gelu({}, approximate='tanh'); F.hardswish({}); F.hardsigmoid({});
    F.relu6({}); F.leaky_relu({}, 0.25); F.elu({}); F.softplus({}); F.mish({}); {}.clamp(-1, 2);
    {}.clamp(max=3).exp(); {}.abs().log1p(); ({}.abs() + 1).rsqrt(); ({}.abs() + 1).sqrt(); {} > 0.3; {} ** 2
"""
_WITH_SCALAR = "{} + {}; {} - {}; {} * {}; {1} - {0}; {0} / 4; {}.clamp_min({}); {0} % 3; {0} // 2"
_BINARY = """
    {} + {}; {} + {}; {} - {}; {} * {}; {} * {}; {} / ({}.abs() + 1); torch.add({}, {}, alpha=2); {} < {};
    torch.maximum({}, {}); torch.minimum({}, {}); torch.where({0} > 0.3, {0}, {1}); torch.lerp({}, {}, 0.25);
    {}.masked_fill({} > 0.3, 2); torch.addcmul({0}, {0}, {1}, value=0.5); ({} > 0.3) & ({} < 0.3)
"""


def template(draft, table):
    return draft.choice(table.split(";")).strip()


def _memory_format(draft, tensor):
    special = {4: "channels_last", 5: "channels_last_3d"}.get(tensor.dim(), "contiguous_format")
    return f"memory_format=torch.{draft.one_of(special, 'contiguous_format')}"


def unary(draft, *tests):
    name, _ = draft.pick(*tests)
    if draft.chance(0.35):
        return template(draft, _WITH_SCALAR).format(name, draft.scalar())
    return template(draft, _UNARY).format(name)


def binary(draft, *tests):
    name, tensor = draft.pick(*tests)
    # Any other tensor seldom fits, which tests the errors.
    names = [name, draft.partner(tensor) if draft.chance(0.95) else draft.pick()[0]]
    draft.shuffle(names)
    return template(draft, _BINARY).format(*names)


def copy(draft, *tests):
    name, tensor = draft.pick(*tests)
    memory_format = _memory_format(draft, tensor)
    return name + draft.one_of(
        f".to({draft.choice(FLOATS)})",
        f".to({draft.dtype})",
        f".to({draft.dtype}, {memory_format})",
        f".to({draft.one_of(torch.int64, torch.int32)})",
        ".clone()",
        f".clone({memory_format})",
        ".contiguous()",
        f".contiguous({memory_format})",
        ".cpu().to(device)",
    )


def reduction(draft):
    name, tensor = draft.pick(has_dims)
    dims = tuple(sorted(draft.sample(range(tensor.dim()), draft.randint(1, tensor.dim()))))
    over = f"{dims}, keepdim={draft.chance(0.5)}"
    options = [f".sum({over})", f".amax({over})", f".amin({over})", ".sum()", ".max()", f".cumsum({dims[0]})"]
    if is_float(tensor):
        options += [f".mean({over})", f".mean({over})", ".mean()", f".var({over}, correction=0)"]
        options += [f".{kind}({draft.dim(tensor)})" for kind in ("softmax", "log_softmax", "logsumexp")]
        options += [
            f".norm({draft.one_of(1, 2, 2, 'torch.inf')}, {over})",
            ".softmax(-1)",
            ".mean(-1, keepdim=True)",
        ]
    return name + draft.choice(options)


def gate(draft):
    name, tensor = draft.pick(is_float, has_dims)
    match draft.one_of("prelu", "glu", "softmax"):
        case "prelu":
            channels = tensor.size(1) if tensor.dim() > 1 and draft.chance(0.7) else 1
            return f"F.prelu({name}, {draft.constant([channels], tensor.dtype)})"
        case "glu":
            return f"F.glu({name}, {draft.dim(tensor)})"
    mask, _ = draft.pick(lambda t: t.shape == tensor.shape)
    return f"torch._safe_softmax({name}.masked_fill({mask} > 0, -torch.inf), {draft.dim(tensor)})"


def _affine(draft, shape, dtype):
    return ", ".join(draft.constant(shape, dtype) if draft.chance(0.8) else "None" for _ in range(2))


def batch_norm(draft, name, training):
    tensor = draft.tensor(name)
    shape = tensor.shape[1:2]
    dtype = torch.float32 if tensor.itemsize == 2 and draft.chance(0.6) else tensor.dtype
    running = "None, None"
    if not training or draft.chance(0.7):
        running = ", ".join(draft.constant(shape, dtype, positive=p, learns=False) for p in (False, True))
    return f"F.batch_norm({name}, {running}, {_affine(draft, shape, dtype)}, training={training})"


def group_norm(draft, name):
    tensor = draft.tensor(name)
    channels = tensor.size(1)
    groups = draft.choice([count for count in range(1, 9) if channels % count == 0])
    # Stock eager's channels-last backward crashes on the CPU if the input needs no gradient.
    learns = not tensor.is_cpu or (tensor.is_contiguous() and min(tensor.shape[1:]) > 1)
    affine = [draft.constant([channels], tensor.dtype, learns=learns) for _ in range(draft.one_of(0, 2, 2))]
    return f"F.group_norm({', '.join([name, str(groups), *affine])})"


def norm(draft):
    name, tensor = draft.pick(is_float, has_dims, lambda t: t.dim() > 1)
    channels, last = tensor.size(1), tuple(tensor.shape[-draft.one_of(1, 1, 2) :])
    match draft.one_of("batch", "batch", "group", "instance", "layer", "rms", "unit"):
        case "unit":
            return f"F.normalize({name}, {draft.one_of(1, 2, 2)}, {draft.dim(tensor)})"
        case "batch":
            return batch_norm(draft, name, draft.chance(0.7))
        case "group":
            return group_norm(draft, name)
        case "instance":
            return f"F.instance_norm({name}, None, None, {_affine(draft, [channels], tensor.dtype)})"
        case "layer":
            return f"F.layer_norm({name}, {last}, {_affine(draft, last, tensor.dtype)})"
    return f"F.rms_norm({name}, {last}, {draft.constant(last, tensor.dtype)}, 1e-5)"


def convolution(draft, *tests):
    name, tensor = draft.pick(is_image, lambda t: t.size(1) <= 32, *tests)
    dims, channels = tensor.dim() - 2, tensor.size(1)
    groups = draft.one_of(1, 1, 1, channels, 2 - channels % 2)
    width = draft.one_of(8, 8, 16, 5) if draft.large else draft.one_of(1, 2, 3, 4, 8)
    outputs = channels if draft.chance(0.4) else groups * max(1, width // groups)
    taps, transposed = draft.one_of(1, 2, 3, 3), draft.chance(0.15)
    options = {"padding": taps // 2, "stride": draft.one_of(1, 1, 1, 2), "groups": groups}
    options["dilation"] = 2 if min(tensor.shape[2:]) > 2 and draft.chance(0.1) else 1
    shape = [channels, outputs // groups] if transposed else [outputs, channels // groups]
    shape += [taps] * dims
    suffix = f".div({math.ceil(math.sqrt(math.prod(shape[1:])))})"
    if dims > 1 and draft.chance(0.1):
        suffix += f".contiguous(memory_format=torch.channels_last{'_3d' * (dims == 3)})"
    operands = [name, draft.constant(shape, tensor.dtype, suffix=suffix)]
    if draft.chance(0.5):
        operands.append(draft.constant([outputs], tensor.dtype))
    operands += [f"{key}={value}" for key, value in options.items() if value != (key != "padding")]
    return f"F.conv{'_transpose' * transposed}{dims}d({', '.join(operands)})"


def matmul(draft):
    name, tensor = draft.pick(is_float, has_dims, lambda t: t.size(-1) <= 64)
    outputs = draft.randint(1, 8)
    weight = draft.constant([outputs, tensor.size(-1)], tensor.dtype)
    bias = draft.constant([outputs], tensor.dtype) if draft.chance(0.5) else None
    return f"F.linear({name}, {weight}, {bias})"


def spatial(draft):
    name, tensor = draft.pick(is_image)
    dims = tensor.dim() - 2
    smooth = ("linear", "bilinear", "trilinear")[dims - 1]
    options = [
        f"F.max_pool{dims}d({name}, 3, {draft.one_of(1, 2)}, 1)",
        f"F.avg_pool{dims}d({name}, 2, ceil_mode=True)",
        f"F.adaptive_avg_pool{dims}d({name}, {draft.one_of(1, 2)})",
        f"F.adaptive_max_pool{dims}d({name}, {draft.one_of(1, 2)})",
        f"F.interpolate({name}, size={draft.randint(1, 7)}, mode='{draft.one_of('nearest', smooth)}')",
        f"F.pad({name}, {(1, 0) * dims}, mode='{draft.one_of('reflect', 'replicate', 'circular')}')",
        f"F.channel_shuffle({name}, {2 - tensor.size(1) % 2})",
    ]
    if tensor.size(-3) % 4 == 0:
        options.append(f"F.pixel_shuffle({name}, 2)")
    if tensor.size(-1) % 2 == tensor.size(-2) % 2 == 0:
        options.append(f"F.pixel_unshuffle({name}, 2)")
    return draft.choice(options)


def pool(draft):
    """Windows of many taps, and those so large that an average is a reduction."""
    name, tensor = draft.pick(is_image, lambda t: t.dim() == 4)
    if draft.chance(0.5):
        window = tuple(draft.choice([k for k in range(1, 19) if size % k == 0]) for size in tensor.shape[2:])
        return f"F.{draft.one_of('avg', 'avg', 'max')}_pool2d({name}, {window})"
    window = draft.one_of((4, 4), (4, 4), (3, 5), (2, 7), (5, 5))
    options = f"{window}, {draft.one_of(1, 2, 4)}, {tuple(draft.one_of(0, k // 2, k // 2) for k in window)}"
    return f"F.{draft.one_of('avg', 'max')}_pool2d({name}, {options}, ceil_mode={draft.chance(0.2)})"


def upsample(draft):
    name, tensor = draft.pick(is_image)
    factors = tuple(draft.one_of(1, 2, 2, 2, 3, 4) for _ in tensor.shape[2:])
    size = tuple(factor * size for factor, size in zip(factors, tensor.shape[2:], strict=True))
    amount = draft.one_of(f"scale_factor={factors}", f"size={size}")
    if tensor.dim() == 4 and draft.chance(0.3):
        return f"F.interpolate({name}, {amount}, mode='bilinear', align_corners={draft.chance(0.5)})"
    return f"F.interpolate({name}, {amount}, mode='{draft.one_of('nearest', 'nearest-exact')}')"


def factory(draft):
    """Masks and constants, as attention makes them."""
    name, tensor = draft.pick(has_dims)
    shape, length = tuple(tensor.shape[-2:]), tensor.size(-1)
    positions = f"torch.arange({draft.one_of(length, f'-2, {length - 2}')}, device=device)"
    return draft.one_of(
        f"{name}.masked_fill(torch.ones({shape}, dtype=torch.bool, device=device).triu(1), 2)",
        f"{name} + torch.full({shape}, {draft.scalar()}, device=device).tril()",
        f"torch.where({positions} < {draft.randint(0, length)}, {name}, {draft.scalar()})",
        f"{positions}[:, None] >= {positions}",
        f"{name}.new_{draft.one_of('zeros', 'ones')}({shape})",
        f"{name}.new_full({shape}, {draft.scalar()})",
        f"torch.full_like({name}, {draft.scalar()})",
    )


def random(draft):
    name, _ = draft.pick(is_float)
    return draft.one_of(
        f"F.dropout({name}, 0.5)",
        f"F.dropout({name}, 0.25)",
        f"torch.native_dropout({name}, {draft.one_of(0.1, 0.5)}, True)[{draft.one_of(0, 0, 1)}]",
        f"torch.rand_like({name})",
        f"torch.randn_like({name}) + {name}",
        f"torch.zeros_like({name})",
    )


def subscript(draft, tensor):
    def item(size):
        start = draft.randrange(size)
        return draft.one_of(
            ":", ":", ":", f"{start}", f"{start}:", f":{start + 1}", "::2", f"{start}:{start + 1}"
        )

    items = [item(size) for size in tensor.shape[: draft.randint(1, tensor.dim())]]
    return f"[{', '.join(items if draft.chance(0.97) else [':0'])}]"


def _as_strided(draft, tensor):
    capacity = tensor.untyped_storage().nbytes() // tensor.itemsize
    shape = tuple(draft.randint(1, 4) for _ in range(draft.randint(1, 4)))
    strides = tuple(draft.choice((0, 1, 2, 3, *tensor.stride())) for _ in shape)
    spare = capacity - 1 - sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if spare < 0:
        raise Unsuitable
    return f".as_strided({shape}, {strides}, {draft.one_of(0, draft.randint(0, spare))})"


def view(draft, *tests):
    name, tensor = draft.pick(has_dims, *tests)
    rank, dim = tensor.dim(), draft.randrange(tensor.dim())
    size, wider = tensor.size(dim), tuple(3 if size == 1 else size for size in tensor.shape)
    if draft.chance(0.08):
        return name + _as_strided(draft, tensor)
    return name + draft.one_of(
        *[subscript(draft, tensor)] * 4,
        f".permute({draft.order(rank)})",
        f".permute({draft.order(rank)}).reshape({draft.factors(tensor.numel())})",
        f".movedim({min(1, rank - 1)}, -1)",
        f".movedim(-1, {min(1, rank - 1)})",
        f".transpose({dim}, {draft.dim(tensor)})",
        f".reshape({draft.factors(tensor.numel())})",
        f".view({draft.factors(tensor.numel())})",
        f".flatten({dim})",
        f".flatten({dim}, {min(dim + 1, rank - 1)})",
        f".unflatten({dim}, {draft.factors(size)})",
        f".unsqueeze({draft.randint(0, rank)})",
        ".squeeze()",
        f".expand({draft.one_of(wider, (2, *wider))})",
        f".unfold({dim}, {draft.randint(1, min(size, 3))}, {draft.randint(1, 3)})",
        f".chunk(2, {dim})[{draft.one_of(0, -1)}]",
        f".unbind({dim})[-1]",
        f".diagonal(0, {dim}, {dim - 1})",
        ".detach()",
        ".data",
    )


# The ones that other threads may run at the same time, with their weights.
PURE = {unary: 14, binary: 14, copy: 6, reduction: 7, matmul: 2, spatial: 4, pool: 2, upsample: 2, view: 18}
PURE |= {addressing.join: 5, addressing.move: 4, addressing.gather: 6}
PURE |= {addressing.interleave: 2, addressing.two_layouts: 1}
ALL = PURE | {norm: 7, gate: 2.5, factory: 2, random: 2}
ALL |= {addressing.scatter: 2, losses.by_element: 3, losses.by_class: 3}
