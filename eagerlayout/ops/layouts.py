"""The layouts in which an op's own kernel may be given its inputs."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import NamedTuple

import torch

from ..ir.program import DTYPES
from ..lowering import table


class Constraint(enum.IntEnum):
    # The strides that the program sees.
    EAGER = 0
    # Channels-last if an input is hidden. For contiguous images, eager's results are contiguous.
    FOLLOWS = 1
    # The same, but channels-last always.
    CHANNELS_LAST = 2
    # Any dense layout. The results' strides do not depend on it.
    DENSE = 3
    # Contiguous. The results' strides do not depend on it.
    CONTIGUOUS = 4


_FOLLOWS = """
    max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d
    _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d
    upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d _upsample_nearest_exact3d
    upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
    reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d
    native_batch_norm cudnn_batch_norm
""".split()
_FOLLOWS_FORWARD_ONLY = "cat constant_pad_nd pixel_shuffle pixel_unshuffle channel_shuffle mean sum".split()

# By op name, for every overload that writes no tensor.
_BUILT_IN = {
    **{f"aten::{name}": Constraint.FOLLOWS for name in _FOLLOWS + _FOLLOWS_FORWARD_ONLY},
    **{f"aten::{name}_backward": Constraint.FOLLOWS for name in _FOLLOWS},
    **{f"aten::{name}": Constraint.DENSE for name in ("any", "all", "_local_scalar_dense")},
}
# Batch norm accepts these in any shape, but only on some of its paths, which the layout selects.
_VECTORS = frozenset("weight bias running_mean running_var save_mean save_invstd save_var".split())
# Likewise, only some of its paths accept these in unequal dtypes.
_PARAMETERS = frozenset("weight bias running_mean running_var".split())
# With no positive amount in this argument the op clones a slice, which can have strides of its own.
_CLONES_UNLESS_POSITIVE = {("aten::constant_pad_nd", "pad")}


class Fault(NamedTuple):
    """Where ATen's channels-last GPU kernel for an op is wrong, or departs from its contiguous one."""

    dtype: torch.dtype | None = None
    # The name of a list argument.
    unless_zero: str | None = None
    # The name of an optional tensor.
    without: str | None = None
    always: bool = False


_GPU_FAULTS = {
    # It leaves the padding out of its coordinates, and so gives wrong gradients.
    "aten::avg_pool2d_backward": Fault(unless_zero="padding"),
    # It gives the bias an empty gradient.
    "aten::native_batch_norm_backward": Fault(without="weight"),
    # Its shared memory can be misaligned, which loses the CUDA context.
    "aten::max_pool2d_with_indices": Fault(dtype=torch.float64),
    # It copies where, with nothing to shuffle, the contiguous one returns its input.
    "aten::channel_shuffle": Fault(always=True),
}
_registered: dict[tuple[str, str], Constraint] = {}
# Called after a registration.
on_change: list[Callable[[], None]] = []


def built_in(name: str) -> Constraint:
    return _BUILT_IN.get(name, Constraint.EAGER)


class ChannelsLastLimits(NamedTuple):
    """When an op with `Constraint.FOLLOWS` must not run channels-last. Each field is a bit mask."""

    # The ranks at which its input is a batch of images with channels second.
    image_ranks: int = 1 << 4 | 1 << 5
    # The arguments that hold a number for each channel, and are no images whatever their rank.
    vectors: int = 0
    # The vectors that the program passed in, as opposed to those that a forward pass saved.
    parameters: int = 0
    # The dtypes and the arguments that its `Fault` names.
    faulty_dtypes: int = 0
    faulty_unless_zero: int = 0
    faulty_without: int = 0
    clones_unless_positive: int = 0


def channels_last_limits(op: table.Op) -> ChannelsLastLimits:
    if op.namespace != "aten":
        return ChannelsLastLimits()
    name = op._schema.name
    fault = _GPU_FAULTS.get(name, Fault())
    ranks = (5,) if "3d" in name else (4,) if "2d" in name or "pixel" in name else (4, 5)
    return ChannelsLastLimits(
        image_ranks=sum(1 << rank for rank in ranks),
        vectors=table.mask(op, lambda argument: argument.name in _VECTORS),
        parameters=table.mask(op, lambda argument: argument.name in _PARAMETERS),
        faulty_dtypes=sum(
            1 << code for code, dtype in DTYPES.items() if fault.always or dtype == fault.dtype
        ),
        faulty_unless_zero=table.mask(op, lambda argument: argument.name == fault.unless_zero),
        faulty_without=table.mask(op, lambda argument: argument.name == fault.without),
        clones_unless_positive=table.mask(
            op, lambda argument: (name, argument.name) in _CLONES_UNLESS_POSITIVE
        ),
    )


def registered(name: str, overload: str) -> Constraint | None:
    return _registered.get((name, overload))


def register_layout_constraint(op: object, constraint: str) -> None:
    """Says in which layouts a custom op may be given its inputs.

    This also promises that the op writes only what its schema declares, keeps no reference to an input,
    and has finished with its inputs when the current stream has run it.

    Args:
        op: An op such as `torch.ops.torchvision.roi_align`, one of its overloads, or a `custom_op`.
        constraint: One of
            "follows": the op takes 4-d and 5-d inputs channels-last too, and returns contiguous results for
            contiguous inputs;
            "channels_last": the same, and it is faster that way;
            "dense": it takes any dense layout, and its results' strides do not depend on that;
            "contiguous": it makes its inputs contiguous;
            "eager": it needs the strides that the program sees.
    """
    names = [member.name.lower() for member in Constraint]
    if not isinstance(constraint, str):
        raise TypeError(f"eagerlayout: the constraint must be one of {names}, but got {constraint!r}")
    if constraint not in names:
        raise ValueError(f"eagerlayout: the constraint must be one of {names}, but got {constraint!r}")
    op = getattr(op, "_opoverload", op)
    if isinstance(op, torch._ops.OpOverloadPacket):
        overloads = [getattr(op, name) for name in op.overloads()]
    elif isinstance(op, torch._ops.OpOverload):
        overloads = [op]
    else:
        raise TypeError(f"eagerlayout: expected an op such as torch.ops.my_library.my_op, but got {op!r}")
    for overload in overloads:
        if overload.namespace == "aten":
            raise ValueError(f"eagerlayout: {overload} is built in, and its constraint cannot be changed")
        if overload.is_view:
            raise ValueError(f"eagerlayout: {overload} returns a view, so it needs eager's strides")
    for overload in overloads:
        _registered[overload._schema.name, overload._schema.overload_name] = Constraint[constraint.upper()]
    for callback in on_change:
        callback()
