"""A fused kernel draws eager's own dropout mask."""

import pytest
import torch

import eagerlayout
from tests.lazy import expect_state, hidden
from tests.support import EXACT, check

pytestmark = pytest.mark.gpu

LAYOUTS = {
    "small": lambda make: make(3, 8),
    "one thread block": lambda make: make(31, 64),
    "several turns for each thread": lambda make: make(1031, 8, 649),
    "transposed": lambda make: make(40, 24).T,
    "slice": lambda make: (make(100, 16) * 2)[3:],
}


def draw_twice(x, p):
    x.requires_grad_()
    first, second = (torch.native_dropout(x, p, True) for _ in range(2))
    expect_state(first[0], "pending")
    return first, second, torch.autograd.grad(first[0], x, x.detach()), torch.cuda.get_rng_state()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_mask_and_stream(forced, layout, dtype):
    def program():
        # The offset's high word counts too.
        index = torch.cuda.current_device()  # This fills in the generators, if nothing has yet.
        torch.cuda.default_generators[index].set_offset(2**34 - 8)
        x = LAYOUTS[layout](lambda *shape: torch.randn(shape, device="cuda", dtype=dtype))
        return draw_twice(x.detach(), 0.3)

    check(program, expect={"launches": bool, "replays": 0}, tolerance=EXACT, seed=2**63 + 2**40 + 5)


def test_hidden_layout(forced):
    check(lambda: draw_twice(hidden("cuda"), 0.5), expect={"launches": bool, "restores": 0}, tolerance=EXACT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_while_the_kernel_compiles(dtype):
    def program():
        x = torch.randn(3000, 1000, device="cuda", dtype=dtype)
        return draw_twice(x.cos().floor().neg().abs().ceil().neg().detach(), 0.1)

    check(program, expect="replays", tolerance=EXACT, repeats=1)
    eagerlayout.wait_for_kernels()


@pytest.mark.parametrize("cut", [lambda x: x[:21], lambda x: x[1:17]], ids=["size", "address"])
def test_unaligned_input_is_left_to_eager(forced, cut):
    check(
        lambda: torch.native_dropout(cut(torch.randn(32, device="cuda")), 0.3, True)[0] * 2,
        expect="launches",
        tolerance=EXACT,
    )
