"""Expressions that pick, move or join elements, which a kernel does by its addressing."""

from .draft import has_dims


def index(draft, shape, size, *, wraps=False, narrow=True):
    """Text for indices into `size` elements, which are all valid: on a GPU, any other ends the process."""
    dtype = ", torch.int32" * (narrow and draft.chance(0.15))
    text = f"indices({draft.randrange(1000)}, {tuple(shape)}, {-size * wraps}, {size}{dtype})"
    return f"({text} * 3 % {size})" if draft.chance(0.25) else text


def _index_like(draft, shape, dim, size):
    """As `gather` and `scatter_add` take it. Often it varies only along `dim`."""
    if draft.chance(0.5):
        return index(draft, shape, size, narrow=False)
    line = [length if each == dim % len(shape) else 1 for each, length in enumerate(shape)]
    return f"{index(draft, line, size, narrow=False)}.expand({tuple(shape)})"


def _resized(draft, tensor, dim):
    shape = list(tensor.shape)
    shape[dim] = draft.one_of(1, 2, 5, shape[dim])
    return shape


def gather(draft, *tests):
    name, tensor = draft.pick(has_dims, *tests)
    dim = draft.dim(tensor)
    size, shape = tensor.size(dim), [draft.randint(1, 4) for _ in range(draft.one_of(0, 1, 1, 1, 2, 2))]
    match draft.one_of("embedding", "select", "gather", "index", "indices"):
        case "embedding":
            table = name if tensor.dim() == 2 else f"{name}.reshape({size}, -1)"
            rows = len(tensor) if tensor.dim() == 2 else size
            return f"F.embedding({index(draft, shape, rows)}, {table}{', padding_idx=0' * draft.chance(0.2)})"
        case "select":
            return f"{name}.index_select({dim}, {index(draft, shape[:1], size)})"
        case "gather":
            return f"{name}.gather({dim}, {_index_like(draft, _resized(draft, tensor, dim), dim, size)})"
        case "index":
            return f"{name}[{':, ' * (dim % tensor.dim())}{index(draft, shape, size, wraps=True)}]"
    items = [":"] * tensor.dim()
    for each in draft.sample(range(tensor.dim()), min(tensor.dim(), draft.one_of(2, 2, 3))):
        own = [draft.one_of(1, length, length) for length in shape[draft.one_of(0, 0, 1) :]]
        items[each] = index(draft, own, tensor.size(each), wraps=True)
    return f"{name}[{', '.join(items)}]"


def scatter_call(draft, name, *, in_place=False):
    """The method call, to follow the tensor's name, that adds to some of its elements."""
    tensor = draft.tensor(name)
    dim = draft.dim(tensor)
    size, shape = tensor.size(dim), _resized(draft, tensor, dim)
    if draft.chance(0.4):
        source = f"{name}.index_select({dim}, {index(draft, [shape[dim]], size)})"
    else:
        source = draft.constant(shape, tensor.dtype)
    source += draft.one_of("", " * 2", ".relu()")
    suffix = "_" * in_place
    if draft.chance(0.5):
        return f".scatter_add{suffix}({dim}, {_index_like(draft, shape, dim, size)}, {source})"
    alpha = draft.one_of(1, 1, 2, -1)
    return f".index_add{suffix}({dim}, {index(draft, [shape[dim]], size)}, {source}, alpha={alpha})"


def scatter(draft):
    name, _ = draft.pick(has_dims)
    return draft.one_of(name, f"torch.zeros_like({name})") + scatter_call(draft, name)


def move(draft):
    name, tensor = draft.pick(has_dims)
    rank = tensor.dim()
    dims = tuple(each - draft.one_of(0, rank) for each in draft.order(rank)[: draft.one_of(1, 1, 2, 3)])
    shifts = tuple(draft.randint(-tensor.size(dim), tensor.size(dim)) for dim in dims)
    repeats = tuple(draft.one_of(1, 1, 1, 2, 3) for _ in range(rank + draft.chance(0.2)))
    return name + draft.one_of(
        *[f".flip({dims})", f".roll({shifts}, {dims})", f".repeat({repeats})"] * 2,
        f".roll({shifts[0]})",
        f".repeat_interleave(2, {dims[0]})",
        f".{draft.one_of('tril', 'triu')}({draft.randint(-2, 2)})",
    )


def interleave(draft):
    """As a rotary embedding does. Often the rows are whole vectors."""
    name, tensor = draft.pick(has_dims)
    if draft.chance(0.7):
        name, length = f"{name}.repeat({(*[1] * (tensor.dim() - 1), 8)}).relu()", 8 * tensor.size(-1)
    else:
        length = tensor.size(-1)
    pairs = length // 2
    views = [f"[..., {start}:{2 * pairs}:2]" for start in (0, 1)] * 2 + [f"[..., :{pairs}]"]
    rows = draft.let(name)
    first, second = (rows + draft.one_of(*views) + draft.one_of("", " * 2") for _ in range(2))
    joined = f"torch.stack([{first}, {second}], -1).flatten(-2)"
    return draft.one_of(joined, f"({joined} + {rows}[..., :{2 * pairs}])")


def two_layouts(draft):
    """One value, flattened from two layouts, for one kernel to read."""
    name, _ = draft.pick(lambda tensor: tensor.dim() == 4)
    layouts = [f"{name}.contiguous(memory_format=torch.channels_last).permute(0, 2, 3, 1)", name]
    first, second = (f"{layouts[each]}.flatten()[::{draft.one_of(1, 3, 7)}]" for each in draft.order(2))
    return f"torch.cat([{first}, {second}])"


def join(draft):
    name, tensor = draft.pick(has_dims)
    dim = draft.dim(tensor)
    if draft.chance(0.35):
        amounts = tuple(draft.one_of(0, 1, 1, 2, -1) for _ in range(2 * draft.randint(1, tensor.dim())))
        return f"F.pad({name}, {amounts}, value={draft.one_of(0, 0, 2)})"
    pieces = [name] + [
        draft.pick(lambda t: t.shape == tensor.shape)[0]
        + draft.one_of("", "", "", " * 2", " * 2", ".float()")
        for _ in range(draft.one_of(0, 1, 1, 4, 7))
    ]
    if draft.chance(0.3):
        return f"torch.stack([{', '.join(pieces)}], {draft.one_of(dim, tensor.dim())})"
    for _ in range(draft.one_of(0, 0, 1, 3)):
        shape = list(tensor.shape)
        shape[dim] = draft.randint(0, 3)
        pieces.insert(draft.randint(0, len(pieces)), draft.constant(shape, tensor.dtype))
    return f"torch.cat([{', '.join(pieces)}], {dim})"
