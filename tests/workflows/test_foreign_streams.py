"""Work that torch's dispatcher does not see is in order with deferred work wherever it is with eager's.

Each test has a process of its own, since the runtime behaves otherwise once any side stream has been used.
"""

import pytest
import torch

import eagerlayout
from tests.lazy import expect_state, hidden, pending, plain, same_as_eager
from tests.processes import run_python
from tests.support import state_of

pytestmark = pytest.mark.gpu


def wait_through_cupy():
    import cupy

    cupy.cuda.runtime.deviceSynchronize()


def stall():
    torch.cuda._sleep(100_000_000)


def wait_for_event():
    event = torch.Event("cuda")
    event.record()
    event.synchronize()


WAITS = [
    wait_for_event,
    wait_through_cupy,
    lambda: torch.accelerator.current_stream().synchronize(),
    torch.accelerator.synchronize,
    lambda: plain("cuda").sum().item(),
    lambda: plain("cuda").cpu(),
    lambda: plain("cuda").nonzero(),
]


def overwrite_an_input(wait, is_read_first):
    import cupy

    x = plain("cuda")
    y = expect_state(x * 2, "pending")
    wait()
    stall()
    if is_read_first:
        y.roll(1)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.cuda.runtime.memsetAsync(x.data_ptr(), 0, x.nbytes, stream.ptr)
        stream.synchronize()
    return y


def read_a_result(wait, make, is_read_first):
    import cupy

    y, host = make("cuda"), torch.empty(512).pin_memory()
    wait()
    stall()
    if is_read_first:
        y.cumsum(0)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.cuda.runtime.memcpyAsync(host.data_ptr(), y.data_ptr(), y.nbytes, 2, stream.ptr)
        stream.synchronize()
    return host


def cupy_streams():
    for wait in WAITS:
        for is_read_first in (False, True):
            same_as_eager(lambda: overwrite_an_input(wait, is_read_first))  # noqa: B023
            for make in (pending, hidden):
                same_as_eager(lambda: read_a_result(wait, make, is_read_first))  # noqa: B023


def side_stream_after_the_block():
    side = torch.cuda.Stream()
    eagerlayout.enable(lambda: plain("cuda") * 2)()
    for _ in range(3):
        x = torch.ones(2, 16, 4, 4, device="cuda")
        with eagerlayout.enable():
            y = expect_state(x * 2, "pending")
            plain("cuda").sum().item()
            stall()
        with torch.cuda.stream(side):
            x.zero_()
        torch.cuda.synchronize()
        assert y.min().item() == 2


def item_leaves_values_pending():
    with eagerlayout.enable():
        y = pending("cuda")
        plain("cuda").sum().item()
        assert state_of(y) == "pending"


def green_context():
    def program():
        stall()
        results = [earlier := pending("cuda")]
        context.set_context()
        try:
            for step in range(3):
                stall()
                results.append((torch.full_like(earlier, step) * 2 + earlier).roll(1))
        finally:
            context.pop_context()
        return [each + pending("cuda") for each in results]

    pending("cuda")
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    same_as_eager(program)


@pytest.mark.parametrize(
    "case", [cupy_streams, side_stream_after_the_block, item_leaves_values_pending, green_context]
)
def test_ordering(case):
    if case is cupy_streams:
        pytest.importorskip("cupy")
    run_python(f"from {__name__} import {case.__name__} as case; case()", EAGERLAYOUT_FORCE=1)
