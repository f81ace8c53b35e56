"""Triton expressions that convert between dtypes as ATen does.

Inside a kernel a float16 or bfloat16 value is carried as the float32 that it equals.
"""

import torch

from ...ir.program import HALVES, widened

_NAMES = {
    torch.bool: ("int1", "i1"),
    torch.uint8: ("uint8", "u8"),
    torch.int8: ("int8", "i8"),
    torch.int16: ("int16", "i16"),
    torch.int32: ("int32", "i32"),
    torch.int64: ("int64", "i64"),
    torch.float16: ("float16", "fp16"),
    torch.bfloat16: ("bfloat16", "bf16"),
    torch.float32: ("float32", "fp32"),
    torch.float64: ("float64", "fp64"),
}


def triton_type(dtype: torch.dtype) -> str:
    return f"tl.{_NAMES[dtype][0]}"


def signature_type(dtype: torch.dtype) -> str:
    return _NAMES[dtype][1]


def _to(expression: str, dtype: torch.dtype) -> str:
    return f"{expression if expression.isidentifier() else f'({expression})'}.to({triton_type(dtype)})"


def rounded(expression: str, dtype: torch.dtype) -> str:
    """Rounds the result of arithmetic done in `widened(dtype)`."""
    return f"rt.round_{signature_type(dtype)}({expression})" if dtype in HALVES else expression


def converted(expression: str, source: torch.dtype, target: torch.dtype) -> str:
    if source == target:
        return expression
    if target == torch.bool:
        return f"({expression} != 0)"
    return rounded(
        expression if widened(source) == widened(target) else _to(expression, widened(target)), target
    )


def loaded(expression: str, dtype: torch.dtype) -> str:
    return f"{expression}.to(tl.float32)" if dtype in HALVES else expression


def to_store(expression: str, dtype: torch.dtype) -> str:
    if dtype == torch.bfloat16:
        return f"rt.to_bf16({expression})"
    return _to(expression, dtype) if dtype == torch.float16 else expression
