"""What the user can change, for each reason that has an answer. A plain string is a reason from csrc/."""

from __future__ import annotations

from ..lowering.reasons import Reason

_ROWS: dict[tuple[Reason | str, ...], str] = {
    (Reason.BACKWARD_OUTSIDE,): "Call backward() inside the block.",
    (Reason.OTHER_THREAD,): "Enter eagerlayout.enable() on that thread too, or set EAGERLAYOUT=1.",
    (
        Reason.OUTSIDE,
        "it was used outside the block",
    ): "If that work is part of the step, move it into the block.",
    (Reason.INEXACT,): "Drop exact=True, unless you need eager's bits.",
    (Reason.RECOMPUTED,): "Checkpoint fewer layers if memory allows, or use built-in ops for the function.",
    (Reason.FUSION_OFF,): "Drop fusion=False or EAGERLAYOUT_FUSION=0.",
    (Reason.SKIPPED,): "Take the op out of skip= or EAGERLAYOUT_SKIP.",
    (Reason.FOREACH,): "If these are an optimizer's ops, create it with fused=True.",
    (Reason.CUSTOM_OP,): (
        "If it causes restores and can take other layouts, say so with register_layout_constraint()."
    ),
    (Reason.STRIDES, Reason.MIXED_STRIDES): "Call contiguous() on that argument.",
    (Reason.FAULT,): "Report the warning that came with it.",
    (
        "its kernel is still compiling",
    ): "Run a step, call eagerlayout.wait_for_kernels(), and explain the next.",
    (
        "the op ran on a side stream",
    ): "Run the model on the default stream, and keep side streams for transfers.",
    (
        "a CUDA graph is being captured, or a memory pool is in use",
        "a CUDA graph replays the kernels that it captured",
    ): "Graphs and memory pools get stock eager's kernels. Time the step without them too.",
    ("another dispatch mode is on",): "Leave the other mode, such as a FLOP counter, off in ordinary steps.",
    ("an input's memory belongs to a file, numpy or another owner",): (
        "Clone such a tensor once. For weights from safetensors or mmap=True: "
        "`for t in (*model.parameters(), *model.buffers()): t.data = t.data.clone()`."
    ),
    ("the program has taken an input's address",): (
        "Give numpy, DLPack or whatever calls data_ptr() a clone, unless it must share the memory."
    ),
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
