"""Expressions for losses. Each function returns source text."""

from . import addressing
from .draft import Unsuitable, has_dims, is_float


def _reduction(draft):
    return f"reduction='{draft.one_of('mean', 'sum', 'none')}'"


def _weight(draft, shape, dtype):
    return draft.constant(shape, dtype, positive=True, learns=False) if draft.chance(0.5) else None


def by_element(draft):
    name, tensor = draft.pick(is_float, has_dims)
    target, truth = draft.pick(lambda t: t.shape == tensor.shape)
    kind = draft.one_of("mse", "l1", "logits", "probabilities")
    if kind in ("mse", "l1"):
        # Eager leaves a reduced loss at the start of the storage that held every element's.
        return f"F.{kind}_loss({name}, {target}, {_reduction(draft)}).clone()"
    options = f"{_weight(draft, tensor.shape[draft.dim(tensor) :], tensor.dtype)}, {_reduction(draft)}"
    if kind == "logits":
        options += f", pos_weight={_weight(draft, tensor.shape[-1:], tensor.dtype)}"
        return f"F.binary_cross_entropy_with_logits({name}, {target}.sigmoid(), {options})"
    # On a GPU, a value outside [0, 1] ends the process, and other rounding could take a sigmoid there.
    if tensor.isnan().any() or truth.isnan().any():
        raise Unsuitable
    name += draft.one_of(".sigmoid()", ".sigmoid()", "")
    return f"F.binary_cross_entropy({name}.clamp(0, 1), {target}.clamp(0, 1), {options}).clone()"


def by_class(draft):
    name, tensor = draft.pick(is_float, has_dims, lambda t: t.dim() > 1)
    batch, classes, *space = tensor.shape
    target, ignored = (
        addressing.index(draft, [batch, *space], classes, narrow=False),
        draft.one_of(-100, 0, -1),
    )
    target += " - 1" * (ignored == -1)
    weight = _weight(draft, [classes], tensor.dtype)
    options = f"{target}, {weight}, ignore_index={ignored}, {_reduction(draft)}"
    return draft.one_of(
        f"F.cross_entropy({name}, {options})",
        f"F.cross_entropy({name}, {options}, label_smoothing={draft.one_of(0.0, 0.125)})",
        f"F.nll_loss({name}, {options})",
    )
