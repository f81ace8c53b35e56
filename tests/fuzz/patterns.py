"""Runs of statements that a fusion looks for, and that single random statements would seldom line up."""

import math
import re

import torch

from . import expressions, statements
from .draft import FLOATS, has_dims, is_float


def _fresh(draft, shape):
    return draft.let(
        draft.data(shape, draft.dtype) + ".requires_grad_()" * (draft.trains and draft.chance(0.7))
    )


def _rows(draft):
    """A live tensor of two or more dimensions, or new rows as a transformer has them."""
    if draft.chance(0.5):
        return draft.pick(is_float, has_dims, lambda t: t.dim() > 1)[0]
    leading = [draft.randint(1, 4) for _ in range(draft.randint(0, 2))]
    length = draft.randint(32, 70) if draft.large else draft.randint(1, 9)
    return _fresh(draft, [*leading, length, draft.one_of(1, 3, 8, 16, 33, 64)])


def _pointwise(draft, name):
    return draft.let(draft.one_of(expressions.unary, expressions.binary)(draft, draft.only(name)))


def _meanwhile(draft):
    """Other ops, which leave recent results unread more often than a random statement does."""
    for _ in range(draft.randint(0, 2)):
        if draft.chance(0.3):
            statements.add_statement(draft)
        else:
            other = draft.constant([draft.randint(1, 4)] * 2, draft.dtype)
            draft.let(draft.one_of(f"{other} @ {other}", f"({other} * 2).cumsum(0)", f"{other} + 1"), "c")


def _maybe_backward(draft, name):
    if draft.tensor(name).requires_grad and draft.chance(0.7):
        statements.backward(draft, draft.only(name))


def unread_sum(draft):
    """As the gradient of a bias or of a norm's weight."""
    source = _rows(draft)
    pending = _pointwise(draft, source)
    leading = tuple(range(draft.randint(1, max(1, draft.tensor(pending).dim() - 1))))
    total = draft.let(f"{pending}.sum({leading}, keepdim={draft.chance(0.5)})")
    if draft.chance(0.3):
        draft.let(f"({pending} * {source}).sum({leading})")
    inputs = [source, pending]
    if draft.chance(0.5):
        draft.emit(f"del {inputs.pop()}")
    _meanwhile(draft)
    for _ in range(draft.randint(1, 3)):
        tensor = draft.tensor(total)
        match draft.one_of("cast", "view", "accumulate", "write", "write input", "read input"):
            case "cast":
                total = draft.let(f"{total}.to({draft.choice(FLOATS)})")
            case "view":
                total = draft.let(expressions.view(draft, draft.only(total)))
            case "accumulate":
                draft.emit(f"{draft.constant(tensor.shape, tensor.dtype, learns=False)}.add_({total})")
            case "write":
                statements.write(draft, draft.only(total))
            case "write input":
                statements.write(draft, draft.only(draft.choice(inputs)))
            case "read input":
                draft.let(f"{draft.choice(inputs)}.cumsum(-1)")


def _parameter(draft, shape, dtype):
    return draft.let(f"{draft.data(shape, dtype)}.requires_grad_()", "c")


def _trained_norm(draft, name):
    tensor = draft.tensor(name)
    last = tuple(tensor.shape[-1:])
    weight = _parameter(draft, last, tensor.dtype)
    bias = _parameter(draft, last, tensor.dtype) if draft.chance(0.6) else None
    if draft.chance(0.5):
        return f"F.layer_norm({name}, {last}, {weight}, {bias})"
    wide = f"{name}.float()" if tensor.itemsize == 2 else name
    scaled = f"({wide} * torch.rsqrt({wide}.pow(2).mean(-1, keepdim=True) + 1e-5)).to({tensor.dtype})"
    return f"{weight} * {scaled}" + (f" + {bias}" if bias else "")


def residual_norm(draft):
    """A transformer's block, with the norm before or after the sum, and its backward pass."""
    tensor = draft.tensor(name := _rows(draft))
    if not tensor.requires_grad:
        name = draft.let(f"{name} + {_parameter(draft, tensor.shape, tensor.dtype)}")
    width = tensor.size(-1)
    for _ in range(draft.one_of(1, 1, 2)):
        norm_first = draft.chance(0.7)
        branch = draft.let(_trained_norm(draft, name)) if norm_first else name
        if draft.chance(0.6):
            weight = draft.constant([width, width], tensor.dtype, suffix=f".div({math.isqrt(width)})")
            branch = draft.let(f"F.linear({branch}, {weight})")
        name = draft.let(f"{name} + {branch}")
        if not norm_first:
            name = draft.let(_trained_norm(draft, name))
    # A second pass adds to the gradients of the first.
    for _ in range(draft.one_of(1, 1, 2)):
        statements.backward(draft, draft.only(name))


def siblings(draft):
    """Values that share an input, and are all pending when the block is left."""
    source = _rows(draft)
    if draft.chance(0.5):
        source = _pointwise(draft, source)
    names = [source]
    for _ in range(draft.randint(2, 5)):
        parent = source if draft.chance(0.8) else draft.choice(names)
        kind = draft.one_of(expressions.unary, expressions.binary, expressions.binary, expressions.copy)
        names.append(draft.let(kind(draft, draft.only(parent))))
    if draft.chance(0.4):
        draft.emit(f"del {names.pop(0)}")
    while draft.machine.blocks:
        draft.emit("leave()")
    try:
        if draft.chance(0.5):
            statements.write(draft, draft.only(draft.choice(names)))
    finally:
        draft.emit("enter(enable())")


def dying_input(draft):
    """A stored value that only pending ones read, some of which outlive the first to be computed."""
    source = draft.let(f"{_rows(draft)}.roll(1)")
    cut = draft.randint(0, len(draft.tensor(source)))
    parts = [f"{source}[:{cut}]", f"{source}[{cut}:]"] if draft.chance(0.6) else [source]
    pieces = [draft.let(f"{part} * 2" if draft.chance(0.7) else f"{part}.relu()") for part in parts]
    joined = _pointwise(draft, draft.let(f"torch.cat([{', '.join(pieces)}])"))
    for name in (source, *(piece for piece in pieces if draft.chance(0.6))):
        draft.emit(f"del {name}")
    draft.let(f"{joined}.roll(1)")


def softmax(draft):
    name = _rows(draft)
    if draft.chance(0.6):
        name = _pointwise(draft, name)
    tensor = draft.tensor(name)
    dim = -1 if draft.chance(0.7) else draft.dim(tensor)
    kind = draft.one_of("softmax", "log_softmax")
    # Large scores overflow unless the maximum is taken off first.
    scores = draft.one_of(name, name, f"({name} * 0.125)", f"({name} * 50)")
    if kind == "softmax" and draft.chance(0.3):
        scores += f".masked_fill({draft.partner(tensor)} > 1, -torch.inf)"
    dtype = f", dtype={torch.float32}" * draft.chance(0.2)
    name = draft.let(f"{scores}.{kind}({dim}{dtype})")
    if draft.chance(0.25):
        name = draft.let(f"F.pad({name}, {draft.one_of(0, 0, 2), draft.randint(1, 7)})")
    _maybe_backward(draft, _pointwise(draft, name) if draft.chance(0.5) else name)


def written_attention(draft):
    """In half precision, its operands are padded once for all their products."""
    batch, length, width = draft.randint(1, 3), draft.randint(5, 13), draft.one_of(5, 8)
    queries, keys, values = (_fresh(draft, [batch, length, width]) for _ in range(3))
    weights = draft.let(f"torch.bmm({queries} * 0.25, {keys}.mT).softmax(-1)")
    name = draft.let(f"torch.bmm({weights}, {values} * 2)")
    if draft.chance(0.3):
        statements.write(draft, draft.only(weights))
    _maybe_backward(draft, name)


def plain_group_norm(draft):
    """No convolution comes before it, so its input is neither hidden nor pending."""
    high = 12 if draft.large else 5
    sizes = [draft.randint(1, high) for _ in range(draft.one_of(0, 1, 2, 2, 2, 3))]
    name = _fresh(draft, [draft.randint(1, 3), draft.one_of(2, 4, 6, 8, 16), *sizes])
    name = draft.let(expressions.group_norm(draft, name))
    _maybe_backward(draft, draft.let(f"F.silu({name})") if draft.chance(0.5) else name)


def held_convolution(draft):
    """Folding would skip the first convolution's own result, but the program still holds it."""
    draft.emit("enter(torch.no_grad())")
    try:
        text = expressions.convolution(draft)
        held, operands = draft.let(text), re.findall(r"\b[cv]\d+", text)
        name = draft.let(expressions.batch_norm(draft, held, training=False))
        draft.emit(draft.one_of(f"{name} = {name}.relu()", f"{name}.relu_()"))
        if draft.chance(0.15):
            statements.write(draft, draft.only(held))
        last = draft.let(expressions.convolution(draft, draft.only(name)))
        if draft.chance(0.6):
            draft.emit(f"del {name}")
        if draft.chance(0.6):
            draft.emit(f"see({last})")
    finally:
        draft.emit("leave()")
    _meanwhile(draft)
    match draft.one_of("read", "compute", "write", "write operand", "delete", "keep"):
        case "read":
            statements.read_raw(draft, draft.only(held))
        case "compute":
            _pointwise(draft, held)
        case "write":
            statements.write(draft, draft.only(held))
        case "write operand":
            statements.write(draft, draft.only(draft.choice(operands)))
        case "delete":
            draft.emit(f"del {held}")


def stem(draft):
    """A network's first convolution: strided, on an image of few channels."""
    dims, channels = draft.one_of(2, 2, 2, 2, 1, 3), draft.randint(1, 3)
    stride, taps = draft.one_of(2, 2, 2, 3, 4), draft.one_of(1, 2, 3, 3, 4, 5, 7, *[10] * (dims == 1))
    low, high = {1: (700, 900), 2: (30, 48), 3: (10, 13)}[dims] if draft.large else (taps, taps + 6)
    name = _fresh(draft, [draft.randint(1, 3), channels, *(draft.randint(low, high) for _ in range(dims))])
    outputs, scale = draft.one_of(3, 8, 8, 16), math.isqrt(channels * taps**dims)
    weight = draft.constant([outputs, channels, *[taps] * dims], draft.dtype, suffix=f".div({scale})")
    bias = draft.constant([outputs], draft.dtype) if draft.chance(0.5) else None
    padding = draft.one_of(0, taps // 2, taps // 2)
    statements.layer(draft, f"F.conv{dims}d({name}, {weight}, {bias}, {stride}, {padding})")


ALL = (
    unread_sum,
    residual_norm,
    siblings,
    dying_input,
    softmax,
    written_attention,
    plain_group_norm,
    held_convolution,
    stem,
)


def any_pattern(draft):
    draft.choice(ALL)(draft)
