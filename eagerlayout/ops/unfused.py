"""For `explain()`: what it means when an op runs its own kernel."""

from __future__ import annotations

import functools
import re

import torch

from ..config.settings import Off
from ..lowering import table
from ..lowering.reasons import Reason
from ..lowering.trace import Target
from . import layouts, replaced

# Besides views, these move no data that fusion could save.
_NO_WORK = re.compile(
    r"""(prim|profiler)::.* | aten::(
        (new_)?empty.* | _unsafe_view | unsafe_(split.*|chunk) | set_.* | _?resize.* | lift.* | _lazy_clone
      | record_stream | _?pin_memory
    )""",
    re.VERBOSE,
)
_CONVOLUTIONS = re.compile(r"aten::convolution(_backward)?")
# These are one tuned kernel in eager already.
_LIBRARY_CALLS = re.compile(
    r"""_?c10d.* | aten::(
        (add|badd|_int_|_scaled_|_grouped_)?b?mm_? | (add)?mv | dot | linear | matmul | _addmm_activation
      | .*_attention.* | _fused_(adamw?|sgd|adagrad)_ | _cudnn_rnn.* | mkldnn_rnn.*
    )""",
    re.VERBOSE,
)
# These read no more of their first argument than they return.
_GATHERS = re.compile(r"aten::(embedding|index|index_select|gather|take)")


@functools.cache
def kind_of(name: str, overload: str) -> str | None:
    """The kind of its entry in a report, or None if it is not worth one."""
    if _NO_WORK.fullmatch(name):
        return None
    if _LIBRARY_CALLS.fullmatch(name):
        return "library"
    if (op := table.find_op(name, overload)) is not None and op.namespace == "aten":
        gives_tensors = op._schema.is_mutable or any("Tensor" in str(r.type) for r in op._schema.returns)
        if op.is_view or torch.Tag.inplace_view in op.tags or not gives_tensors:
            return None
    return "convolution" if _CONVOLUTIONS.fullmatch(name) else "fallback"


def bytes_moved(name: str, argument_bytes: int, result_bytes: int) -> int:
    if _GATHERS.fullmatch(name):
        return 2 * result_bytes
    # As for the convolutions that the runtime runs itself.
    if _CONVOLUTIONS.fullmatch(name):
        return result_bytes
    # As `zeros_like` and `new_ones` do, these only look at their argument's shape.
    return result_bytes if name.endswith("_like") or "::new_" in name else argument_bytes + result_bytes


def reason_for(name: str, overload: str, target: Target) -> str:
    """For a call that no lowering was tried on. Empty for a library call that nothing got in the way of."""
    if target.settings.skips(name, overload):
        return (Reason.OUTSIDE if isinstance(target.settings, Off) else Reason.SKIPPED).value
    if replaced.is_replaced(name):
        return Reason.OWN_KERNEL.value
    if (kind := kind_of(name, overload)) != "fallback":
        return "eager: no rule covers its sizes, strides or dtypes" if kind == "convolution" else ""
    if (name, overload) in table.ROWS:
        return (Reason.TOO_SMALL if target.compiles else target.why_no_kernels).value
    if not name.startswith("aten::") and layouts.registered(name, overload) is None:
        return Reason.CUSTOM_OP.value
    return Reason.NO_LOWERING.value
