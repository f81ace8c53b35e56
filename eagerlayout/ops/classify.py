"""Classifies an op, which tells the interceptor what it must do to the arguments before the op runs.

The enums and `Rule` mirror csrc/ops/rule.h.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..config.settings import Settings
from ..lowering import table
from . import layouts, queued, replaced
from .layouts import Constraint
from .queued import Queues

Key = torch._C.DispatchKey


class Kind(enum.IntEnum):
    # Unknown behaviour: its arguments become plain first.
    OPAQUE = 0
    # Made of other ops, which come through the interceptor in turn.
    COMPOSITE = 1
    # Reads sizes, strides and dtypes only.
    METADATA = 2
    # Returns views of its first argument.
    VIEW = 3
    DETACH = 4
    # Writes the arguments in `written`, reads the rest and keeps none.
    READS = 5
    CONVOLUTION = 6
    CONVOLUTION_BACKWARD = 7
    # Like READS, but its matrices may get rows that are padded to the alignment of tensor cores, or go
    # to another library.
    MATMUL = 8
    # Like READS, but its lowerings are for one element of its lists.
    FOREACH = 9


class Decomposition(enum.IntEnum):
    """The other ops that may take an op's place: see csrc/dispatch/decompositions.cpp."""

    NONE = 0
    PADDED_BMM = 1
    UNSCALE = 2


class Waits(enum.IntEnum):
    """Whether the host waits for the GPU in an op."""

    NEVER = 0
    ALWAYS = 1
    IN_BLOCKING_TRANSFER = 2
    WITH_A_MASK = 3


@dataclass(frozen=True)
class Rule:
    kind: Kind
    constraint: Constraint = Constraint.EAGER
    # The next four are bit masks over the arguments. First, those that the op writes.
    written: int = 0
    # The arguments whose values select a lowering. Sizes and scalars do not, so new ones need no Python.
    structural: int = 0
    # The weights, whose casts are worth caching between calls.
    weights: int = 0
    # The arguments that lowerings see as None. They come after every other tensor.
    unread: int = 0
    has_lowerings: bool = False
    queues: Queues = Queues.NEVER
    # A mask of the arguments that make the op draw random numbers unless they are zero.
    dropout: int = 0
    waits: Waits = Waits.NEVER
    decomposition: Decomposition = Decomposition.NONE
    widens_under_autocast: bool = False


_VIEWS = frozenset(
    """view _unsafe_view _reshape_alias alias as_strided expand permute transpose t squeeze unsqueeze select
    slice split split_with_sizes unsafe_split unsafe_split_with_sizes unbind unfold diagonal""".split()
)
_METADATA = frozenset(
    """empty_like zeros_like ones_like full_like rand_like randn_like new_empty new_empty_strided new_zeros
    new_ones new_full is_same_size _fused_sdp_choice _new_zeros_with_same_feature_meta""".split()
)
# These look at, share or replace the storage itself.
_STORAGE_PREFIXES = (
    "set",
    "resize",
    "_resize",
    "is_set_to",
    "equal",
    "_lazy_clone",
    "lift",
    "_nested",
    "_has_same_storage",
)
# Some schemas hide that these arguments are written.
_SECRETLY_WRITTEN = frozenset({"running_mean", "running_var", "dropout_state", "reserve", "noise"})
_WEIGHTS = {"mm": ("mat2",), "addmm": ("self", "mat2"), "_addmm_activation": ("self", "mat2")}
# Empty after our own forward pass, and no node can hold an empty tensor.
_UNREAD = {"cudnn_batch_norm_backward": "reserveSpace"}
# Autocast has no rule for these ops, and so stays on inside their kernels. Each kernel may return the result
# of a `softmax` or a `sum`, which a GPU's autocast runs in float32. The `_foreach_*` ops call such ops only
# on their slow paths, which we never fuse.
_WIDEN_UNDER_AUTOCAST = frozenset(
    {"_safe_softmax", "convolution_backward", "native_layer_norm_backward", "_fused_rms_norm_backward"}
)
_CONVOLUTIONS = {"convolution": Kind.CONVOLUTION, "convolution_backward": Kind.CONVOLUTION_BACKWARD}
_DECOMPOSITIONS = {
    ("aten::bmm", ""): Decomposition.PADDED_BMM,
    ("aten::_amp_foreach_non_finite_check_and_unscale_", ""): Decomposition.UNSCALE,
}


def _is_written(argument: torch.Argument) -> bool:
    return argument.alias_info is not None and argument.alias_info.is_write


def _is_structural(argument: torch.Argument) -> bool:
    kind: Any = argument.real_type
    while kind.containedTypes():
        kind = kind.containedTypes()[0]
    return kind.kind() not in ("SymIntType", "NumberType")


def _has_own_kernel(op: table.Op) -> bool:
    keys = (Key.CPU, Key.CUDA, Key.CompositeExplicitAutograd, Key.CompositeExplicitAutogradNonFunctional)
    return any(map(op.has_kernel_for_dispatch_key, keys))


def _waits(op: table.Op) -> Waits:
    if op._schema.name in ("aten::_to_copy", "aten::copy_"):
        return Waits.IN_BLOCKING_TRANSFER
    if op._schema.name in ("aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_"):
        return Waits.WITH_A_MASK
    reads_data = torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
    return Waits.ALWAYS if reads_data or op._schema.name == "aten::_linalg_check_errors" else Waits.NEVER


def classify(name: str, overload: str, settings: Settings) -> Rule:
    op = table.find_op(name, overload)
    if op is None:
        return Rule(Kind.OPAQUE)
    widens = name.removeprefix("aten::") in _WIDEN_UNDER_AUTOCAST
    return replace(_classify(op, name, overload, settings), waits=_waits(op), widens_under_autocast=widens)


def _classify(op: table.Op, name: str, overload: str, settings: Settings) -> Rule:
    if settings.skips(name, overload) or replaced.is_replaced(name) or len(op._schema.arguments) > 64:
        return Rule(Kind.OPAQUE)
    if name == "aten::max_pool1d":
        # With a dispatch mode on, this composite would decompose differently than in eager.
        return Rule(Kind.READS, Constraint.EAGER)
    if op.has_kernel_for_dispatch_key(Key.CompositeImplicitAutograd) and not _has_own_kernel(op):
        return Rule(Kind.COMPOSITE)
    rearranges = settings.layout and not settings.exact
    written = table.mask(op, _is_written)
    if op.namespace != "aten":
        constraint = layouts.registered(name, overload)
        if constraint is None:
            return Rule(Kind.OPAQUE)
        return Rule(Kind.READS, constraint if rearranges else Constraint.EAGER, written=written)

    short = name.removeprefix("aten::")
    if short == "detach":
        return Rule(Kind.DETACH)
    if not written and short in _VIEWS and overload != "dtype":
        return Rule(Kind.VIEW)
    if not written and short in _METADATA and overload in ("", "generator"):
        has_lowerings = (name, overload) in table.ROWS
        return Rule(Kind.METADATA, structural=table.mask(op, _is_structural), has_lowerings=has_lowerings)
    if op.is_view or torch.Tag.inplace_view in op.tags or short.startswith(_STORAGE_PREFIXES):
        return Rule(Kind.OPAQUE)
    if not written and short in _CONVOLUTIONS:
        return Rule(_CONVOLUTIONS[short])
    keeps_weights = settings.folding and not written
    is_matmul = rearranges and not written and short in ("mm", "addmm")
    decomposition = _DECOMPOSITIONS.get((name, overload), Decomposition.NONE)
    decomposes = (
        settings.fusion and not settings.exact if decomposition == Decomposition.UNSCALE else rearranges
    )
    return Rule(
        Kind.MATMUL if is_matmul else Kind.FOREACH if short.startswith("_foreach_") else Kind.READS,
        layouts.built_in(name) if rearranges and not written else Constraint.EAGER,
        written=written | table.mask(op, lambda argument: argument.name in _SECRETLY_WRITTEN),
        structural=table.mask(op, _is_structural),
        weights=table.mask(op, lambda argument: keeps_weights and argument.name in _WEIGHTS.get(short, ())),
        unread=table.mask(op, lambda argument: argument.name == _UNREAD.get(short)),
        has_lowerings=(name, overload) in table.ROWS,
        queues=queued.how_it_queues(op),
        dropout=table.mask(op, lambda argument: queued.draws_for(op, argument)),
        decomposition=decomposition if decomposes else Decomposition.NONE,
    )
