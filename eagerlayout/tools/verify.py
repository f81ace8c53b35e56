"""`verify()`: checks the user's own step, op by op, against stock eager."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..lowering.table import Op
from ..runtime import process, scope
from ..runtime.mode import Mode
from . import op_check, source_line


class VerificationError(AssertionError):
    """The first op whose result was not eager's.

    Attributes:
        op: Its name, such as "aten::add.Tensor", which `enable(skip=...)` accepts.
        source: The user's file and line, and in a backward pass the autograd node.
    """

    op: str
    source: str


@dataclass(repr=False)
class Verification:
    """The progress of a `verify()` block.

    Attributes:
        checked: Ops compared with stock eager.
        uncompiled: Ops that ran without a kernel that was still compiling. Verifying again covers those too.
        error: What the block raises as it ends.
    """

    checked: int = 0
    uncompiled: int = 0
    error: VerificationError | None = None

    def __repr__(self) -> str:
        if self.error is not None:
            return str(self.error)
        if not self.checked:
            return "eagerlayout: verify() checked nothing; eagerlayout.explain() says why"
        text = f"eagerlayout: all {self.checked} ops checked agree with stock eager"
        if self.uncompiled:
            text += f"; {self.uncompiled} ran before their kernels were compiled, so verify another step"
        return text


_lock = threading.Lock()
# The blocks under way, on any thread. Replaced, never changed, so that `_check` needs no lock.
_active: tuple[Verification, ...] = ()


@contextlib.contextmanager
def verify() -> Iterator[Verification]:
    """Enables eagerlayout for the block, and checks each fused, folded or re-laid-out result against eager.

    Values must agree up to rounding; dtypes, shapes, strides and the random stream exactly. The block keeps
    the options of an enclosing `enable()`. It is many times slower than usual, on every enabled thread::

        with eagerlayout.verify() as result:
            step()
        print(result)

    Raises:
        VerificationError: As the block ends, naming the first op that differed and its source line.
    """
    verification = Verification()
    try:
        with scope.enable(), _checking(verification):
            yield verification
    except Exception:
        # A wrong result is the likely cause of whatever went wrong after it.
        if verification.error is None:
            raise
        raise verification.error  # noqa: B904
    if verification.error is not None:
        raise verification.error
    if not verification.checked:
        warnings.warn(repr(verification), RuntimeWarning, stacklevel=3)


@contextlib.contextmanager
def _checking(verification: Verification) -> Iterator[None]:
    global _active
    started = process.current()
    if started is None:
        yield
        return
    with _lock:
        if not _active:
            Mode.checker = _check
            started.listen(op_check.note_event)
            started.extension.set_verifying(True)
        _active = (*_active, verification)
    try:
        yield
    finally:
        with _lock:
            _active = tuple(other for other in _active if other is not verification)
            if not _active:
                started.extension.set_verifying(False)
                started.stop_listening(op_check.note_event)
                Mode.checker = None


def _check(mode: Mode, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    waiting = [verification for verification in _active if verification.error is None]
    with torch._C.DisableTorchFunction():
        if not waiting:
            return op_check.run_unchecked(mode, op, args, kwargs)
        check = op_check.OpCheck(mode, op, args, kwargs)
        result = check.run()
        problem = check.find_problem(result)
        for verification in waiting:
            verification.checked += check.compares
            verification.uncompiled += check.missed_kernel
            if problem is not None and verification.error is None:
                verification.error = _error(check, problem)
    return result


def _error(check: op_check.OpCheck, problem: str) -> VerificationError:
    op, source = check.call.op.name(), source_line.current()
    lines = [f"eagerlayout: {op} differs from stock eager at {source or 'an unknown line'}", problem]
    for name, tensor in check.call.inputs.items():
        lines.append(
            f"{name}: {tensor.dtype} {tuple(tensor.shape)}, strides {tensor.stride()}, {tensor.device}"
        )
    lines.append(f'To leave this op to stock eager, use enable(skip="{op}") or EAGERLAYOUT_SKIP={op}.')
    error = VerificationError("\n  ".join(lines))
    error.op, error.source = op, source
    return error
