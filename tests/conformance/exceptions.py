"""The entries of torch's databases that cannot be compared with stock eager in full, and why."""

from typing import Literal, NamedTuple


class Exempt(NamedTuple):
    # "idle mode" compares everything, but with eager under a dispatch mode that does nothing.
    compares: Literal["nothing", "metadata", "idle mode"]
    reason: str


def _all(names, compares, reason):
    return dict.fromkeys(names.split(), Exempt(compares, reason))


OPS = {
    **_all(
        "empty empty_like empty_permuted empty_strided new_empty new_empty_strided resize_ resize_as_",
        "metadata",
        "the result is uninitialised",
    ),
    **_all(
        "torch.ops.aten._efficient_attention_forward torch.ops.aten._flash_attention_forward",
        "metadata",
        "without dropout, the random seed that it returns is uninitialised",
    ),
    **_all("linalg.eig", "idle mode", "under any mode, torch does not check that the loss ignores the phase"),
    **_all("ormqr", "idle mode", "under any mode, torch builds the gradient out of place, in other strides"),
    **_all(
        "prod masked.prod",
        "idle mode",
        "under any mode, torch uses the gradient formula that allows for zeros",
    ),
}

MODULES = {}
