"""Lists the built-in ops that the launch thread may run.

A queued op returns before it has run, so its errors and its results' sizes must follow from its arguments'
sizes, strides and numbers, never from their data. It may write only its results or, if it is an in-place op,
its first argument. It may draw random numbers only from a generator that it is given, and may call no Python.
Any other op runs on the program's thread, once the commands that use its operands have been issued. So does
a listed one whose first run is seen to read data on the host.
"""

from __future__ import annotations

import enum
import re

import torch

from ..lowering import table
from . import replaced


class Queues(enum.IntEnum):
    """Mirrors `Rule::Queues` in csrc/ops/rule.h."""

    NEVER = 0
    AS_IT_IS = 1
    # Its last argument is a generator.
    WITH_A_GENERATOR = 2
    # See csrc/ops/dropout.h.
    AS_DROPOUT = 3


_RANDOM = {
    "bernoulli_.float": Queues.WITH_A_GENERATOR,
    "normal_": Queues.WITH_A_GENERATOR,
    "uniform_": Queues.WITH_A_GENERATOR,
    "exponential_": Queues.WITH_A_GENERATOR,
    "multinomial": Queues.WITH_A_GENERATOR,
    "native_dropout": Queues.AS_DROPOUT,
}
_TAGS = frozenset({torch.Tag.pointwise, torch.Tag.reduction})
_BARRED_TAGS = frozenset(
    {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.nondeterministic_seeded}
)

# Each name stands for its `_backward` ops too.
_NAMES = re.compile(
    r"""(
        mm | addmm | bmm | baddbmm | mv | addmv | dot | _addmm_activation | _int_mm
      | _scaled_dot_product_(flash|efficient|cudnn)_attention
      | _(safe_|log_)?softmax | native_(layer|group)_norm | _fused_rms_norm | _weight_norm_interface
      | embedding | embedding_dense | index | index_select | index_add
      | gather | scatter | scatter_add
      | cat | stack | clone | _to_copy | roll | flip | repeat | tril | triu
      | select | slice | unfold | diagonal | native_dropout_backward
      | constant_pad_nd | (reflection|replication)_pad[123]d | pixel_(un)?shuffle | im2col | col2im
      | _?(adaptive_)?(avg|max)_pool[23]d(_with_indices)? | grid_sampler_[23]d
      | upsample_(nearest[123]|linear1|bilinear2|bicubic2|trilinear3)d | _upsample_nearest_exact[123]d
      | isin | cumsum | logsumexp | sort | topk | argmax | argmin | max | min
      | glu | _prelu_kernel | gelu | elu | leaky_relu | mish | softplus | hardswish | hardsigmoid
      | nll_loss(2d)?(_forward)? | (mse|smooth_l1|huber)_loss | binary_cross_entropy(_with_logits)?
    )(_backward(_data)?)?""",
    re.VERBOSE,
)
_IN_PLACE = frozenset(
    """copy_ fill_ zero_ addmm_ index_add_ index_copy_ index_put_ _index_put_impl_ scatter_ scatter_add_
    masked_fill_""".split()
)


def how_it_queues(op: table.Op) -> Queues:
    name = op._schema.name.removeprefix("aten::")
    is_in_place = name.endswith("_") and len(op._schema.returns) == 1
    if replaced.has_python_kernel(op._schema.name) or (op._schema.is_mutable and not is_in_place):
        return Queues.NEVER
    tags = set(op.tags)
    # A listed name overrides the tags: `index` has a dynamic shape only with a mask, which C++ checks for.
    if name in _IN_PLACE or _NAMES.fullmatch(name) or (tags & _TAGS and not tags & _BARRED_TAGS):
        return Queues.AS_IT_IS
    return _RANDOM.get(op.name().removeprefix("aten::"), Queues.NEVER)


def draws_for(op: table.Op, argument: torch.Argument) -> bool:
    """Whether the op draws random numbers unless this argument is zero."""
    return argument.name == "dropout_p" and not op._schema.name.endswith("_backward")
