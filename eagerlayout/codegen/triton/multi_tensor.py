"""Rewrites a kernel so that one launch does the work of many, each with arguments of its own.

`table` holds 64-bit words. It starts with the first thread block of each of the `rows` launches. Then each
has a row: the two sizes of its grid, and its arguments. csrc/eval/multi_tensor.cpp fills it.
"""

from __future__ import annotations

from dataclasses import replace

from ..source import KernelSource, Parameter
from .loops import Generated

MAX_ROWS = 256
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
    name, width = f"{source.name}_batch", _FIRST_ARGUMENT + len(source.parameters)
    prologue = [
        f"batch_slots = tl.arange(0, {MAX_ROWS})",
        "batch_starts = tl.load(table + batch_slots, batch_slots < rows, 2**31 - 1).to(tl.int32)",
        "batch_number = tl.sum((batch_starts <= tl.program_id(0)).to(tl.int32), 0) - 1",
        "batch_program = tl.program_id(0) - tl.load(table + batch_number).to(tl.int32)",
        f"batch_row = table + rows + batch_number * {width}",
        "batch_across = tl.load(batch_row).to(tl.int32)",
        *(
            f"{each.name} = {_read(each, slot)}"
            for slot, each in enumerate(source.parameters, _FIRST_ARGUMENT)
        ),
    ]
    work = "\n".join(body).replace("tl.num_programs(1)", "tl.load(batch_row + 1).to(tl.int32)")
    if "tl.program_id(1)" in work:
        work = work.replace("tl.program_id(1)", "(batch_program // batch_across)")
        work = work.replace("tl.program_id(0)", "(batch_program % batch_across)")
    else:
        work = work.replace("tl.program_id(0)", "batch_program")
    lines = ["@triton.jit", f"def {name}(table, rows):", *(f"    {line}" for line in prologue), work, ""]
    parameters = (Parameter("table", "*i64", 16), Parameter("rows", "i32"))
    batched = KernelSource(name, "\n".join(lines), parameters, source.num_warps)
    return replace(single, source=batched, reads_table=True)
