"""Rewrites a pointwise kernel so that one launch does the work of many, each with arguments of its own.

`table` has a row of 64-bit words for each of those launches: its first thread block, the width of its grid,
and its arguments. `owners` has the row of each thread block. csrc/eval/batched_launch.cpp fills both.
"""

from __future__ import annotations

from dataclasses import replace

from ..source import KernelSource, Parameter
from .loops import Generated

_FIRST_ARGUMENT = 2
_TYPES = {"i": "tl.int", "u": "tl.uint", "fp": "tl.float", "bf": "tl.bfloat"}


def _triton_type(signature: str) -> str:
    family = signature.rstrip("0123456789")
    return _TYPES[family] + signature.removeprefix(family)


def _read(parameter: Parameter, slot: int) -> str:
    word = f"tl.load(batch_row + {slot})"
    if parameter.type.startswith("*"):
        value = f"{word}.to(tl.pointer_type({_triton_type(parameter.type[1:])}))"
    elif parameter.type.startswith("fp"):
        value = f"{word}.to(tl.int{parameter.type[2:]}).to({_triton_type(parameter.type)}, bitcast=True)"
    else:
        value = f"{word}.to({_triton_type(parameter.type)})"
    return f"tl.multiple_of({value}, {parameter.divisibility})" if parameter.divisibility > 1 else value


def generate(single: Generated) -> Generated:
    source = single.source
    _decorator, _header, *body = source.text.splitlines()
    if "num_programs" in source.text:
        raise ValueError(f"{source.name} cannot be batched, because its programs work together")
    name, width = f"{source.name}_batch", _FIRST_ARGUMENT + len(source.parameters)
    prologue = [
        f"batch_row = table + tl.load(owners + tl.program_id(0)) * {width}",
        "batch_program = tl.program_id(0) - tl.load(batch_row).to(tl.int32)",
        "batch_across = tl.load(batch_row + 1).to(tl.int32)",
        *(
            f"{each.name} = {_read(each, slot)}"
            for slot, each in enumerate(source.parameters, _FIRST_ARGUMENT)
        ),
    ]
    work = "\n".join(body)
    if "tl.program_id(1)" in work:
        work = work.replace("tl.program_id(1)", "(batch_program // batch_across)")
        work = work.replace("tl.program_id(0)", "(batch_program % batch_across)")
    else:
        work = work.replace("tl.program_id(0)", "batch_program")
    lines = ["@triton.jit", f"def {name}(table, owners):", *(f"    {line}" for line in prologue), work, ""]
    parameters = (Parameter("table", "*i64"), Parameter("owners", "*i32"))
    batched = KernelSource(name, "\n".join(lines), parameters, source.num_warps)
    return replace(single, source=batched)
