"""Helpers for the tests of generated convolutions."""

import torch

from eagerlayout.runtime import process
from tests.support import EXACT, check

TRAINING = ["convolution", "convolution_input_gradient", "convolution_weight_gradient"]


def whole_numbers(*shape, device, dtype=torch.bfloat16):
    """Their sums are exact in any order, so results must equal eager's."""
    return torch.randint(-2, 3, shape, device=device).to(dtype)


def kernels_of(program, tolerance=EXACT, repeats=2, **expect):
    """Checks the program against eager. Returns the kernels of its last run, but for changes of layout."""
    names = []

    def listen(event):
        if event.kind == "fusion" and event.detail not in ("fused_copy", "fused_to_copy"):
            names.append(event.detail.removeprefix("fused_"))

    def run():
        names.clear()
        return program()

    process.start().listen(listen)
    try:
        check(
            run, expect={"hidden_convs": bool, "replays": 0, **expect}, tolerance=tolerance, repeats=repeats
        )
    finally:
        process.start().stop_listening(listen)
    return names


def convolutions_of(program, **options):
    return [name for name in kernels_of(program, **options) if name.startswith("convolution")]
