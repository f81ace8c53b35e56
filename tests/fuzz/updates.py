"""Runs of writes to plain tensors, as optimizers make them. They stay pending until something looks."""

import torch

from . import addressing, expressions, statements
from .draft import Unsuitable, has_dims, is_dense, may_overlap_itself, share_storage

_SMALL_SHAPES = [(), (1,), (7,), (24,), (4, 4), (8, 8), (5, 3), (2, 3, 2, 2)]
# Unless it is forced, a foreach op leaves smaller tensors than these to eager.
_LARGE_SHAPES = [(128, 128), (16400,), (32, 32, 4, 4)]

# `a` is the list that an in-place variant writes, and `b` and `c` are others of the same shapes.
_FOREACH = """
    add({a}, {scalar}); add({a}, {b}); add({a}, {b}, alpha={scalar}); add({a}, {scalars}); sub({a}, {b});
    sub({a}, {scalars}); mul({a}, {scalar}); mul({a}, {scalars}); mul({a}, {b}); mul({a}, {one}); div({a}, 3);
    div({a}, {scalars}); div({a}, {positive}); div({a}, {one}.abs() + 1); addcmul({a}, {b}, {c}, {scalar});
    addcmul({a}, {b}, {b}, {scalars}); addcdiv({a}, {b}, {positive}, {scalar}); lerp({a}, {b}, 0.1);
    lerp({a}, {b}, {scalars}); lerp({a}, {b}, {c}); neg({a}); abs({a}); sign({a}); maximum({a}, {b});
    minimum({a}, {scalars}); clamp_min({a}, {scalar}); clamp_max({a}, {b})
"""
_OF_POSITIVES = ("sqrt", "rsqrt", "reciprocal", "log")

_OPTIMIZERS = (
    "SGD({}, 0.1",
    "SGD({}, 0.1, 0.9, weight_decay=0.1, nesterov=True",
    "Adam({}, 0.1, eps=1e-3, weight_decay=0.1, amsgrad=True, maximize=True",
    "AdamW({}, 0.1, eps=1e-3",
    "RMSprop({}, 0.01, eps=1e-3, momentum=0.9, centered=True",
    "Adagrad({}, 0.1, eps=1e-3",
)
_AVERAGES = (
    "{average}.mul_(0.9).add_({value}, alpha=0.1)",
    "{average}.lerp_({value}, 0.1)",
    "{average}.sub_(0.1 * ({average} - {value}))",
    "{average}.copy_({average} * 0.9 + {value} * 0.1)",
    "{average}.data.mul_(0.9).add_({value}.data, alpha=0.1)",
)


def _listed(names):
    return f"[{', '.join(names)}]"


def _shapes(draft):
    shapes = [draft.choice(_SMALL_SHAPES) for _ in range(draft.randint(1, 3))]
    if draft.large:
        shapes.insert(draft.randint(0, len(shapes)), draft.choice(_LARGE_SHAPES))
    return shapes + shapes[-1:] * draft.chance(0.4)


def _plain(draft, shapes, dtype, suffix=""):
    """Tensors that no op of the block has made, and that nothing aliases."""
    return [draft.let(draft.data(shape, dtype) + suffix, "p") for shape in shapes]


def _look(draft, names):
    """What a program may do to a tensor whose write is pending, or that a pending write reads."""
    name = draft.choice(names)
    only = draft.only(name)
    match draft.one_of("compute", "view", "alias", "raw", "write", "thread", "address", "any"):
        case "compute":
            kinds = expressions.unary, expressions.binary, expressions.copy, addressing.gather
            draft.let(draft.choice(kinds)(draft, only))
        case "view":
            view = draft.let(expressions.view(draft, only))
            if draft.chance(0.5):
                statements.write(draft, draft.only(view))
            if draft.chance(0.5):
                draft.emit(f"del {view}")
        case "alias":
            draft.let(name + draft.one_of(".detach()", ".data", ""))
        case "raw":
            statements.read_raw(draft, only)
        case "write":
            statements.write(draft, only)
        case "thread":
            draft.let(f"on_threads(lambda: {name}.clone(), enabled={draft.chance(0.5)})")
        case "address":
            statements.export(draft, only)
        case "any":
            statements.add_statement(draft)


def _maybe_look(draft, names, probability=0.3):
    if draft.chance(probability):
        statements.add_statement(draft, lambda _: _look(draft, names))


def _require_defined(draft, written, read=()):
    """The CPU takes the elements of the lists in order, but a GPU takes them all at once."""
    rows = [[draft.tensor(name) for name in names] for names in (written, *read)]
    for position, target in enumerate(rows[0]):
        if may_overlap_itself(target):
            raise Unsuitable
        for row in rows:
            for other_position, other in enumerate(row):
                is_checked = target.is_cpu and is_dense(target) and is_dense(other)
                is_itself = other is target and other_position == position and len(row) == len(written)
                if share_storage(target, other) and not is_checked and not is_itself:
                    raise Unsuitable


def _foreach_call(draft, lists):
    """Returns the names of the results, if the op has any."""
    a, b, c = (list(draft.choice(lists)) for _ in range(3))
    if draft.chance(0.15):
        # An element may then read what an earlier one has written, or be written twice.
        shape = draft.tensor(a[position := draft.randrange(len(a))]).shape
        draft.one_of(a, b)[position] = draft.pick(lambda t: t.shape == shape and not t.requires_grad)[0]
    single = [name for names in lists for name in names if draft.tensor(name).dim() == 0]
    one = draft.choice(single) if single and draft.chance(0.7) else _plain(draft, [()], draft.dtype)[0]
    positive = f"torch._foreach_add(torch._foreach_abs({_listed(c)}), 1)"
    if draft.chance(0.2):
        op, arguments = draft.one_of(
            (draft.choice(_OF_POSITIVES), f"{positive})"),
            ("exp", f"torch._foreach_clamp_max({_listed(a)}, 2))"),
            ("norm", f"{_listed(a)}, {draft.one_of(1, 2, 'torch.inf')})"),
        )
    else:
        template = expressions.template(draft, _FOREACH)
        op, _, arguments = template.format(
            a=_listed(a),
            b=_listed(b),
            c=_listed(c),
            one=one,
            positive=positive,
            scalar=draft.scalar(),
            scalars=[draft.scalar() or 7 for _ in a],
        ).partition("(")
        if draft.chance(0.75):
            operands = {"{b}": b, "{c}": c, "{one}": [one]}
            _require_defined(draft, a, [names for field, names in operands.items() if field in template])
            draft.emit(f"torch._foreach_{op}_({arguments}")
            return None
    results = [draft.name() for _ in a]
    is_made = draft.emit(f"{', '.join(results)}, = torch._foreach_{op}({arguments}")
    return results if is_made and op != "norm" else None


def foreach_chain(draft):
    shapes = _shapes(draft)
    suffix = draft.one_of("", "", "", "", " * 2", ".transpose(0, -1)")
    lists = [_plain(draft, shapes, draft.dtype, suffix) for _ in range(draft.randint(1, 3))]
    for _ in range(draft.randint(2, 7)):
        if results := _foreach_call(draft, lists):
            lists.append(results)
        if len(lists) > 1 and draft.chance(0.1):
            draft.emit(f"del {', '.join(lists.pop(draft.randrange(len(lists))))}")
        _maybe_look(draft, draft.choice(lists))


def _update_averages(draft, averages, values):
    _require_defined(draft, averages, [values])
    if draft.chance(0.3):
        draft.emit(f"with torch.no_grad(): torch._foreach_lerp_({_listed(averages)}, {_listed(values)}, 0.1)")
        return
    update = draft.choice(_AVERAGES)
    for average, value in zip(averages, values, strict=True):
        draft.emit(f"with torch.no_grad(): {update.format(average=average, value=value)}")
        _maybe_look(draft, [average, value], 0.15)


def moving_average(draft):
    shapes = _shapes(draft)
    values = _plain(draft, shapes, draft.dtype)
    averages = _plain(draft, shapes, draft.one_of(draft.dtype, draft.dtype, torch.float32))
    for _ in range(draft.randint(1, 3)):
        for name in values:
            if draft.chance(0.5):
                statements.write(draft, draft.only(name))
        _update_averages(draft, averages, values)
        _maybe_look(draft, averages + values, 0.5)


def entangled_writes(draft):
    """Each write reads other elements of its own target, or of tensors written before or after it."""
    side = 128 if draft.large else draft.one_of(2, 4, 8)
    names = _plain(draft, [(side, side)] * draft.randint(1, 3), draft.dtype)
    for _ in range(draft.randint(2, 6)):
        target, other, dim = draft.choice(names), draft.choice(names), draft.randrange(2)
        source = draft.one_of(
            f"{other} * 0.5",
            f"{other}.T * 0.5",
            f"{other}[{draft.randrange(side)}] * 0.5",
            f"{other}.roll(1, {dim})",
            f"(-{other}).flip({dim})",
            f"{other}.mean({dim}, keepdim=True)",
            f"{other}.index_select({dim}, {addressing.index(draft, [side], side)})",
            f"torch.cat([{other}[1:] * 2, {target}[:1]])",
        )
        if draft.chance(0.3):
            source = draft.let(source)
            _maybe_look(draft, names, 0.5)
        if draft.chance(0.15):
            statements.scatter_into(draft, draft.only(target))
        _require_defined(draft, [target])
        draft.emit(f"{target}.{draft.one_of('add_', 'sub_', 'copy_')}({source})")
        _maybe_look(draft, names, 0.2)


def _unscale(draft, gradients):
    """As GradScaler does. Returns whether it found a value that is not finite."""
    found = draft.let(f"data(0, (), torch.float32){draft.one_of('.zero_()', ' * 0')}", "p")
    inverse = draft.let(draft.data((), torch.float32, positive=True), "p")
    if draft.chance(0.3):
        bad = draft.one_of("torch.inf", "-torch.inf", "torch.nan")
        draft.emit(f"(lambda t: t.masked_fill_(t > 0.5, {bad}))({draft.choice(gradients)})")
    draft.emit(f"torch._amp_foreach_non_finite_check_and_unscale_({_listed(gradients)}, {found}, {inverse})")
    return draft.tensor(found).item() != 0


def _set_gradients(draft, parameters):
    if draft.chance(0.5):
        terms = [
            f"({name} * {draft.partner(draft.tensor(name))}.detach()).sin().sum()" for name in parameters
        ]
        draft.emit(f"({' + '.join(terms)}).backward()")
        return
    for name in parameters:
        tensor = draft.tensor(name)
        draft.emit(f"{name}.grad = {draft.data(tensor.shape, tensor.dtype)}{draft.one_of('', '', ' * 2')}")


def optimizer_steps(draft):
    shapes = _shapes(draft)
    parameters = _plain(draft, shapes, draft.dtype, ".requires_grad_()")
    averages = _plain(draft, shapes, draft.dtype) if draft.chance(0.3) else []
    optimizer, foreach = draft.name("o"), f"foreach={draft.chance(0.75)}"
    draft.emit(
        f"{optimizer} = torch.optim.{draft.choice(_OPTIMIZERS).format(_listed(parameters))}, {foreach})"
    )
    for _ in range(draft.randint(1, 3)):
        _set_gradients(draft, parameters)
        _require_defined(draft, parameters)
        if draft.chance(0.3) and _unscale(draft, [f"{name}.grad" for name in parameters]):
            # The step is skipped, and the gradients are compared at the end.
            return
        match draft.one_of("norm", "norm", "value", None):
            case "norm":
                order = draft.one_of(2, 2, 1, "torch.inf")
                draft.let(f"torch.nn.utils.clip_grad_norm_({_listed(parameters)}, 1.0, {order}, {foreach})")
            case "value":
                draft.emit(f"torch.nn.utils.clip_grad_value_({_listed(parameters)}, 0.5, {foreach})")
        draft.emit(f"{optimizer}.step()")
        _maybe_look(draft, parameters)
        if averages:
            _update_averages(draft, averages, parameters)
        if draft.chance(0.7):
            draft.emit(f"{optimizer}.zero_grad(set_to_none={draft.chance(0.5)})")
    if draft.chance(0.5):
        draft.emit(f"[see(each) for state in {optimizer}.state.values() for each in state.values()]")


def changed_index(draft):
    """A gather that is still pending when its table or its index is written."""
    name, tensor = draft.pick(has_dims)
    dim = draft.dim(tensor)
    index = draft.let(addressing.index(draft, [draft.randint(1, 6)], tensor.size(dim)), "i")
    if draft.chance(0.5):
        draft.emit(f"{index}.neg_().add_({tensor.size(dim) - 1})")
    # A backward pass would trust an index that had been changed through `.data`.
    draft.let(f"{name}.detach().index_select({dim}, {index})")
    statements.write(draft, draft.only(draft.one_of(name, index)))


ALL = (foreach_chain, foreach_chain, optimizer_steps, moving_average, entangled_writes, changed_index)


def any_update(draft):
    draft.choice(ALL)(draft)
