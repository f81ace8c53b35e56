"""What the code generator hands to the compiler, and what comes back."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

MAX_NAMED_OPS = 8


def kernel_name(ops: Sequence[str]) -> str:
    return "_".join(["fused", *(list(dict.fromkeys(ops))[:MAX_NAMED_OPS] or ["copy"])])


@dataclass(frozen=True)
class Parameter:
    name: str
    # A Triton signature type: "*bf16", "*i1", "i64", "fp32", ...
    type: str
    # A power of two that divides every value passed; for a pointer, its alignment in bytes.
    divisibility: int = 1


@dataclass(frozen=True)
class KernelSource:
    name: str
    # One function called `name`. In Triton it has no constexpr parameters, and may use the names `triton`,
    # `tl`, `libdevice` and `rt`.
    text: str
    # For Triton.
    parameters: tuple[Parameter, ...] = ()
    num_warps: int = 0

    def to_json(self) -> bytes:
        parameters = [vars(parameter) for parameter in self.parameters]
        fields = {"name": self.name, "text": self.text, "parameters": parameters, "num_warps": self.num_warps}
        return json.dumps(fields).encode()

    @cached_property
    def digest(self) -> str:
        """A hash of every field, the same in every process."""
        return hashlib.sha256(self.to_json()).hexdigest()


@dataclass(frozen=True)
class Binary:
    name: str
    # A cubin, or a shared library for the CPU.
    code: bytes
    # The rest are for a GPU. Dynamic shared memory to request at launch.
    shared_bytes: int = 0
    num_warps: int = 0
    # How many null pointers to pass after the kernel's own parameters, for Triton's scratch buffers.
    extra_pointers: int = 0
