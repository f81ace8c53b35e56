"""Decides whether a plain tensor is eager's result, up to rounding."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch

from ..lowering.elementwise import ALL

# Relative. Four units in the last place for halves; wider types leave room for sums taken in another order.
TOLERANCES = {
    torch.bfloat16: 2.0**-5,
    torch.float16: 2.0**-8,
    torch.float32: 2.0**-13,
    torch.float64: 2.0**-33,
}


def tolerance_for(dtypes: Iterable[torch.dtype]) -> float:
    return max((TOLERANCES.get(dtype, 0.0) for dtype in dtypes), default=0.0)


def metadata_difference(got: torch.Tensor, want: torch.Tensor) -> str | None:
    if got.dtype != want.dtype:
        return f"has dtype {got.dtype}, but in eager {want.dtype}"
    if got.shape != want.shape:
        return f"has shape {tuple(got.shape)}, but in eager {tuple(want.shape)}"
    # The stride of a dimension of one element addresses nothing.
    strides = zip(got.shape, got.stride(), want.stride(), strict=True)
    if got.numel() and any(size > 1 and mine != stock for size, mine, stock in strides):
        return f"has strides {got.stride()}, but in eager {want.stride()}"
    return None


def value_difference(
    got: torch.Tensor, want: torch.Tensor, tolerance: float, slack: Callable[[], float] | None
) -> str | None:
    """Each element may be off by `tolerance` times the sum of its own size and the average size.

    `slack` gives an absolute error to allow besides, and is called only if needed. None means that the op
    amplifies no rounding, so that infinities and NaNs must match too.
    """
    if want.dtype not in ALL or want.is_meta:
        return None
    wrong = got != want
    if want.is_floating_point() and wrong.any():
        wide = torch.promote_types(want.dtype, torch.float32)
        sizes = _finite(want.to(wide)).abs_()
        excess = (got.to(wide) - want).abs_() - tolerance * (sizes + sizes.mean(dtype=torch.float64))
        # Below the smallest normal number, rounding errors no longer shrink with the value.
        floor = tolerance * torch.finfo(want.dtype).tiny
        wrong &= ~(excess <= floor) & ~(got.isnan() & want.isnan())
        if slack is not None and wrong.any():
            wrong &= ~(excess <= floor + slack())
            if not want.isfinite().all():
                # How far an overflow spreads depends on the order of the sums.
                wrong &= got.isfinite() & want.isfinite()
    return _describe(got, want, wrong) if wrong.any() else None


def largest(tensor: torch.Tensor) -> float:
    """The largest finite magnitude."""
    return _finite(tensor).abs_().max().item()


def _finite(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.nan_to_num(0.0, 0.0, 0.0)


def _describe(got: torch.Tensor, want: torch.Tensor, wrong: torch.Tensor) -> str:
    errors = (got.double() - want.double()).abs_().nan_to_num_(torch.inf).masked_fill_(~wrong, -1)
    index = tuple(int(each) for each in torch.unravel_index(errors.argmax(), errors.shape))
    return (
        f"is beyond tolerance in {int(wrong.sum())} of {wrong.numel()} elements; "
        f"the worst, at {list(index)}, is {got[index].item():.7g}, but in eager {want[index].item():.7g}"
    )
