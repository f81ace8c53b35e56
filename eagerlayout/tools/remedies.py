"""What the user can change, for each reason that has an answer. A plain string is a reason from csrc/."""

from __future__ import annotations

from torch.optim import Optimizer

from ..lowering.reasons import Reason
from ..runtime.process import Event
from . import module_path

_NEEDS_MEMORY = "the op needs its arguments in memory"
_TORCHS_OWN = ("aten::", "c10d::", "_c10d", "fsdp::")
# These keep an optimizer's step from fusing. One that fuses has fallbacks too, such as for its small tensors.
_WRITES_AT_ONCE = (
    Reason.IN_PLACE.value,
    "a C++ extension may have kept the address of a tensor that it writes",
    "a tensor that it writes has an alias, or its address has been taken",
    "its tensors are parts of larger ones",
)

_ROWS: dict[tuple[Reason | str, ...], str] = {
    (Reason.BACKWARD_OUTSIDE,): "Call backward() inside the block.",
    (Reason.OTHER_THREAD,): (
        "Enter enable() on that thread too, or call set_enabled(True) before it starts."
    ),
    (
        Reason.OUTSIDE,
        "it was used outside the block",
    ): "If that work is part of the step, move it into the block.",
    (Reason.INEXACT,): "Drop exact=True, unless you need eager's bits.",
    (Reason.RECOMPUTED,): "Checkpoint fewer layers if memory allows, or use built-in ops for the function.",
    (Reason.FUSION_OFF,): "Drop fusion=False or EAGERLAYOUT_FUSION=0.",
    (Reason.SKIPPED,): "Take the op out of skip= or EAGERLAYOUT_SKIP.",
    (Reason.FAULT,): "Report the warning that came with it.",
    ("its kernel is still compiling",): (
        "Run a step, call eagerlayout.wait_for_kernels(), and explain the next."
    ),
    ("another library owns the stream, or has its handle",): (
        "Run the model on a torch.cuda.Stream whose cuda_stream no other library takes."
    ),
    ("a memory pool is in use, or a capture began before the first block",): (
        "Warm up inside a block before the capture. Memory pools get stock eager's kernels."
    ),
    ("a CUDA graph replays the kernels that it captured",): "Explain the capture, or its warm-up, instead.",
    ("another dispatch mode is on",): "Leave the other mode, such as a FLOP counter, off in ordinary steps.",
    ("an input's memory belongs to a file, numpy or another owner",): (
        "Clone such a tensor once. For weights from safetensors or mmap=True: "
        "`for t in (*model.parameters(), *model.buffers()): t.data = t.data.clone()`."
    ),
    (
        "the program has taken an input's address",
        "numpy, native code or an uncovered op asked for an input's memory",
    ): ("Give numpy, DLPack or whatever calls data_ptr() a clone, unless it must share the memory."),
    ("the host waits for the GPU, to read a value or a size",): (
        "Keep the value on the GPU, or read it only every few steps."
    ),
    ("the host waits for the GPU, to count a mask's elements",): (
        "Use torch.where() or masked_fill() in place of indexing with a mask."
    ),
    ("the host waits for the GPU, in a blocking copy",): (
        "Make the tensor on the device that needs it, or copy from pinned memory with non_blocking=True."
    ),
    ("the host waits for the GPU, in synchronize()",): "Synchronise only where you time the step.",
    ("a call's sizes are new",): "Explain a later step. If sizes keep changing, pad them to a few values.",
}

REMEDIES = {
    reason.value if isinstance(reason, Reason) else reason: remedy
    for reasons, remedy in _ROWS.items()
    for reason in reasons
}


def for_event(event: Event) -> str:
    """Must be called on the thread, and at the time, that the event is reported."""
    if event.detail in _WRITES_AT_ONCE and _could_be_fused(module_path.running_optimizer()):
        return "This optimizer's writes cannot be deferred. Create it with fused=True."
    is_custom_op = bool(event.op) and not event.op.startswith(_TORCHS_OWN)
    if event.kind == "restore" and event.detail == _NEEDS_MEMORY and is_custom_op:
        return "If the op can take other layouts, say so with eagerlayout.register_layout_constraint()."
    return REMEDIES.get(event.detail, "")


def _could_be_fused(optimizer: Optimizer | None) -> bool:
    if optimizer is None or "fused" not in optimizer.defaults:
        return False
    return not any(group.get("fused") for group in optimizer.param_groups)
