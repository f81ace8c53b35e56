"""The kinds of statement that a program is made of. Each function adds one or a few to a draft."""

import torch

from . import addressing, expressions
from .draft import Unsuitable, has_dims, is_dense, may_overlap_itself, share_storage
from .machine import gradient_of


def _draw(draft, table):
    return draft.choices(list(table), list(table.values()))[0](draft)


def _has_history(tensor):
    try:
        return tensor.grad_fn is not None
    except RuntimeError:  # It is a view that autograd can no longer follow.
        return False


def _may_assign_data(target, source_is_inference):
    """An inference tensor that is given normal data claims a version counter that it lacks.

    Eager then raises wherever a kernel happens to take a view of it, and under any dispatch mode does not.
    """
    return source_is_inference or not target.is_inference()


def image(draft):
    dims = draft.one_of(2, 2, 2, 2, 1, 3)
    if draft.large:
        low, high = {1: (256, 300), 2: (16, 19), 3: (7, 8)}[dims]
        shape = [2, draft.one_of(8, 8, 9, 16), *(draft.randint(low, high) for _ in range(dims))]
    else:
        shape = [
            draft.randint(1, 3),
            draft.one_of(1, 2, 3, 4, 8),
            *(draft.randint(1, 6) for _ in range(dims)),
        ]
    text = draft.data(shape, draft.dtype)
    if dims > 1 and draft.chance(0.15):
        text += f".contiguous(memory_format=torch.channels_last{'_3d' * (dims == 3)})"
    draft.let(text + ".requires_grad_()" * (draft.trains and draft.chance(0.5)))


def compute(draft):
    text = _draw(draft, expressions.ALL)
    name = draft.let(text)
    if text.startswith("F.linear"):
        draft.layers.append([draft.statements[-1], f"see({name})"])


def layer(draft, convolution=None):
    """A convolution and what folds into it. One name is rebound, so that no other reader remains."""
    name = draft.let(convolution or expressions.convolution(draft))
    run, tensor = [draft.statements[-1]], draft.tensor(name)
    by_channel = [tensor.size(1)] + [1] * (tensor.dim() - 2)
    for _ in range(draft.one_of(0, 1, 1, 2, 3)):
        match draft.one_of("norm", "norm", "channel", "scalar", "residual"):
            case "norm":
                run.append(f"{name} = {expressions.batch_norm(draft, name, training=False)}")
            case "channel":
                constant = draft.constant(by_channel, tensor.dtype, positive=True)
                sign = draft.choice("+-*/")
                run.append(
                    draft.one_of(f"{name} = {name} {sign} {constant}", f"{name} {sign}= {constant}")
                    if draft.chance(0.8)
                    else f"{name} = {constant} {draft.choice('+-*')} {name}"
                )
            case "scalar":
                run.append(f"{name} = {name} {draft.choice('+-*')} {draft.scalar()}")
            case "residual":
                run.append(f"{name} = {name} + {draft.partner(tensor)}")
        draft.emit(run[-1])
    if draft.chance(0.4):
        run.append(draft.one_of(f"{name} = {name}.relu()", f"{name}.relu_()"))
        draft.emit(run[-1])
    draft.layers.append([*run, f"see({name})"] if draft.chance(0.5) else run)


def layer_again(draft):
    """Cached and folded weights must notice a change, however it is made."""
    if not draft.layers:
        raise Unsuitable
    run = draft.choice(draft.layers)
    words = "".join(c if c.isalnum() else " " for c in " ".join(run)).split()
    constants = [name for name in draft.constants if name in words]
    for _ in range(draft.randint(1, 3)):
        for statement in run:
            draft.emit(statement)
        name = draft.choice(constants)
        tensor = draft.tensor(name)
        changes = [
            f"{name}.data.mul_(2)",
            f"with torch.no_grad(): {name}.add_(1)",
            f"torch._foreach_mul_([{name}.detach()], 0.5)",
            f"on_threads(lambda: {name}.data.add_(1))",
            f"zero_address({name})",
        ]
        requests = [statement for statement in run if not statement.startswith("see(")]
        changes += [
            f"while_serving({requests!r}, lambda: {name}.data.{write})"
            for write in ("add_(1)", "neg_().abs_()")
        ]
        if _may_assign_data(tensor, torch.is_inference_mode_enabled()):
            changes.append(f"{name}.data = {draft.data(tensor.shape, tensor.dtype, positive=True)}")
        if draft.chance(0.7) and not may_overlap_itself(tensor):
            draft.emit(draft.choice(changes))


def _is_writable(tensor):
    """Eager rejects a write to an expanded tensor, but any other overlap makes the result undefined."""
    expanded = any(
        size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return expanded or not may_overlap_itself(tensor)


def _source(draft, target):
    """Eager checks that a source does not overlap its target only if both are dense."""
    return draft.partner(target, lambda t: not share_storage(t, target) or (is_dense(t) and is_dense(target)))


def _write_text(draft, *tests):
    name, tensor = draft.pick(_is_writable, *tests)
    if tensor.requires_grad and draft.chance(0.2 if _has_history(tensor) else 0.8):
        name += draft.one_of(".data", ".detach()")
    if draft.chance(0.15) and has_dims(tensor) and not may_overlap_itself(tensor):
        return (
            f"{name}{expressions.subscript(draft, tensor)}.{draft.one_of('fill_(2)', 'mul_(2)', 'zero_()')}"
        )
    if draft.chance(0.5):
        return name + draft.one_of(
            ".relu_()",
            ".neg_()",
            ".sigmoid_()",
            ".clamp_(-1, 1)",
            ".zero_()",
            ".uniform_()",
            f".{draft.one_of('add_', 'mul_', 'fill_')}({draft.scalar()})",
        )
    other = _source(draft, tensor)
    return draft.one_of(
        f"{name}.{draft.one_of('add_', 'sub_', 'mul_', 'copy_')}({other})",
        f"{name}.{draft.one_of('add_', 'copy_')}({other})",
        f"{name}.masked_fill_({other} > 0.3, 1)",
        f"{name}.addcmul_({other}, {other}, value=0.5)",
        f"torch._foreach_add_([{name}], [{other}])",
    )


def write(draft, *tests):
    draft.emit(_write_text(draft, *tests))


def scatter_into(draft, *tests):
    name, tensor = draft.pick(has_dims, lambda t: not may_overlap_itself(t), *tests)
    target = name + ".data" * (tensor.requires_grad and not _has_history(tensor))
    draft.emit(target + addressing.scatter_call(draft, name, in_place=True))


def write_out(draft):
    name, tensor = draft.pick(_is_writable, lambda t: not t.requires_grad)
    first, second = _source(draft, tensor), _source(draft, tensor)
    if draft.chance(0.3):
        name = draft.let(f"{name}.new_empty(0)")
    else:
        first += f".expand({tuple(tensor.shape)})"
    function = draft.one_of("add", "mul", "maximum")
    draft.emit(f"torch.{function}({first}.detach(), {second}.detach(), out={name})")


def change_metadata(draft):
    name, tensor = draft.pick(has_dims, lambda t: not t.requires_grad)
    draft.emit(
        name
        + draft.one_of(
            f".transpose_({draft.dim(tensor)}, {draft.dim(tensor)})",
            f".unsqueeze_({draft.dim(tensor)})",
            ".squeeze_()",
            f".set_({draft.pick(lambda t: t.dtype == tensor.dtype)[0]}.detach())",
        )
    )


def assign_data(draft):
    name, tensor = draft.pick()
    # Autograd trusts that what it saved keeps its shape.
    other, source = draft.pick(
        lambda t: t is not tensor and t.dtype == tensor.dtype and t.shape == tensor.shape
    )
    suffix = draft.one_of("", "", " * 2", ".clone()")
    if _may_assign_data(tensor, torch.is_inference_mode_enabled() if suffix else source.is_inference()):
        draft.emit(f"{name}.data = {other}{suffix}")


def resize(draft):
    name, tensor = draft.pick(has_dims, lambda t: not t.requires_grad and t.untyped_storage().resizable())
    capacity = tensor.untyped_storage().nbytes() // tensor.itemsize - tensor.storage_offset()
    if draft.chance(0.5):
        draft.emit(f"{name}.resize_({draft.factors(draft.randint(1, min(capacity, tensor.numel())))})")
    elif any(share_storage(tensor, other) for other in draft.exported):
        raise Unsuitable
    elif tensor.is_inference() and not torch.is_inference_mode_enabled():
        # Eager raises only after growing it, which leaves the new elements uninitialised.
        raise Unsuitable
    elif draft.chance(0.6):
        draft.emit(f"{name}.resize_({capacity + draft.randint(1, 64)})[{capacity}:].fill_(1)")
    else:
        # As sharded training frees its parameters, and brings them back.
        size = f"size = {name}.untyped_storage().nbytes()"
        resized = "; ".join(f"{name}.untyped_storage().resize_({each})" for each in (0, "size"))
        draft.emit(f"{size}; {resized}; whole_storage({name}).fill_(1)")


def delete(draft):
    draft.emit(f"del {draft.pick()[0]}")


def backward(draft, *tests):
    name, tensor = draft.pick(_has_history, *tests)
    keep = f"retain_graph={draft.chance(0.7)}"
    gradient = draft.data(tensor.shape, tensor.dtype)
    other, _ = draft.pick(lambda t: t.requires_grad)
    match draft.one_of("sum", "given", "given", "grad", "retain", "step"):
        case "sum":
            draft.emit(f"{name}.{draft.one_of('sum', 'square().mean')}().backward({keep})")
        case "given":
            draft.emit(f"{name}.backward({gradient}, {keep})")
        case "grad":
            keep = draft.one_of(keep, "create_graph=True")
            draft.let(f"torch.autograd.grad({name}, {other}, {gradient}, {keep})[0]")
        case "retain":
            draft.emit(f"{other}.retain_grad(); {name}.backward({gradient}, {keep})")
        case "step":
            draft.emit(f"{name}.backward({gradient}, {keep})")
            leaf, _ = draft.pick(lambda t: gradient_of(t) is not None and not may_overlap_itself(t))
            draft.emit(f"{leaf}.data.sub_({leaf}.grad.tanh(), alpha=0.125)")
            draft.emit(draft.one_of(f"{leaf}.grad = None", f"{leaf}.grad.zero_()"))


def read_raw(draft, *tests):
    name, tensor = draft.pick(*tests)
    options = [name, f"read_address({name})", f"whole_storage({name})", f"{name}.cpu()"]
    options.append(f"{name}.untyped_storage().nbytes()")
    if tensor.dtype != torch.bfloat16:
        options.append(f"{name}.numpy(force=True)")
    if 0 < tensor.numel() < 500:
        options += [f"{name}.tolist(), {name}.dtype", f"{name}[{(0,) * tensor.dim()}].item(), {name}.dtype"]
    draft.emit(f"see({draft.choice(options)})")


def export(draft, *tests):
    name, tensor = draft.pick(has_dims, *tests)
    plain = f"{name}.detach()" if tensor.requires_grad else name
    copies = [f"copy.deepcopy({plain})", f"pickle.loads(pickle.dumps({plain}))"]
    if draft.chance(0.3):
        draft.let(draft.choice(copies))
        return
    draft.exported.append(tensor.detach())
    if tensor.is_cpu and tensor.dtype != torch.bfloat16 and draft.chance(0.5):
        array = draft.name("a")
        draft.emit(f"{array} = {plain}.numpy()")
        if not may_overlap_itself(tensor):
            draft.emit(f"{draft.name()} = {name} * 2")
            draft.emit(f"{array}[0] = 1")
    elif draft.chance(0.5):
        # DLPack holds the tensor, not its storage, which `set_` or `.data =` on that tensor would free.
        draft.let(f"torch.from_dlpack({name}.detach())")
    else:
        draft.emit(f"zero_address({name})")


def threads(draft):
    enabled = ", enabled=True" * draft.chance(0.5)
    if draft.chance(0.3):
        draft.emit(f"on_threads(lambda: {_write_text(draft)}{enabled})")
    elif draft.chance(0.2):
        # The readers race with the write, so only what the program sees afterwards counts.
        reader = f"racing = {_draw(draft, expressions.PURE)}"
        draft.emit(f"while_serving({[reader]!r}, lambda: {_write_text(draft)})")
    elif draft.chance(0.5):
        draft.let(f"on_threads(lambda: {_draw(draft, expressions.ALL)}{enabled})")
    else:
        # Autograd orders nodes from two threads arbitrarily, and the order decides a gradient's strides.
        both = [f"torch.no_grad()(lambda: {_draw(draft, expressions.PURE)})" for _ in range(2)]
        draft.emit(f"{draft.name()}, {draft.name()} = on_threads({', '.join(both)}{enabled})")


def block(draft):
    depth = len(draft.machine.blocks)
    if depth > 1 and draft.chance(0.6):
        draft.emit("leave()")
    elif depth == 1 and draft.chance(0.4):
        draft.emit("leave()")
        for _ in range(draft.randint(0, 2)):
            add_statement(draft)
        draft.emit("enter(enable())")
    else:
        option = draft.one_of("layout=False", "fusion=False", "folding=False", "exact=True")
        blocks = ["disable()", f"enable({option})", "torch.no_grad()", "torch.inference_mode()"]
        # The CPU's autocast rejects the other half type, even in the ops inside a grouped convolution.
        blocks.append(
            f"torch.autocast(device, {draft.dtype if draft.dtype.itemsize == 2 else torch.bfloat16})"
        )
        draft.emit(f"enter({draft.choice(blocks)})")


WEIGHTS = {
    compute: 50,
    layer: 12,
    layer_again: 3,
    image: 1,
    write: 12,
    scatter_into: 1.5,
    write_out: 2,
    change_metadata: 1.5,
    assign_data: 2,
    resize: 1.5,
    delete: 6,
    backward: 9,
    read_raw: 4,
    export: 2,
    threads: 2,
    block: 3,
}


def add_statement(draft, kind=None):
    try:
        kind(draft) if kind else _draw(draft, WEIGHTS)
    except Unsuitable:
        return
