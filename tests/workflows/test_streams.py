"""CUDA streams and events order deferred work as they order eager's."""

import pytest
import torch

import eagerlayout
from tests.gpu_work import stall, wait_event, wait_generic_event, wait_stream
from tests.lazy import LAZY, hidden, pending, plain, same_as_eager
from tests.networks import classifier, images
from tests.raw_memory import read_floats
from tests.support import CLOSE, check, raised, state_of

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("forced")]


@pytest.mark.parametrize("wait", [wait_stream, wait_event, wait_generic_event])
@pytest.mark.parametrize("make", LAZY)
def test_side_stream_reads_what_the_default_one_made(make, wait):
    def program():
        side = torch.cuda.Stream()
        stall()
        x = make("cuda")
        wait(side)
        with torch.cuda.stream(side):
            y = x * 2
        torch.cuda.default_stream().wait_stream(side)
        return y + 1

    same_as_eager(program)


@pytest.mark.parametrize("wait", [wait_stream, wait_generic_event])
def test_side_stream_overwrites_an_input_after_its_reader(wait):
    def program():
        side, x = torch.cuda.Stream(), plain("cuda")
        stall()
        reader = x * 2 + 1
        wait(side)
        with torch.cuda.stream(side):
            x.zero_()
        torch.cuda.default_stream().wait_stream(side)
        return reader, x + pending("cuda")

    same_as_eager(program)


@pytest.mark.parametrize("kind", ["lazy", "borrowed"])
def test_record_stream_delays_the_reuse_of_memory(kind):
    def program():
        side = torch.cuda.Stream()
        x = hidden("cuda") if kind == "lazy" else plain("cuda")
        wait_stream(side)
        with torch.cuda.stream(side):
            stall()
            y = x * 2
        reader = x * 2 + 1
        x.record_stream(side)
        del x, reader
        squatters = [plain("cuda") for _ in range(8)]
        side.synchronize()
        return y, squatters

    same_as_eager(program)


def test_prefetching_stream_feeds_the_default_one():
    def program():
        side, results = torch.cuda.Stream(), []
        for batch in [plain("cpu").pin_memory() for _ in range(4)]:
            with torch.cuda.stream(side):
                x = batch.to("cuda", non_blocking=True)
            torch.cuda.default_stream().wait_stream(side)
            x.record_stream(torch.cuda.default_stream())
            stall()
            results.append(x * 2 + pending("cuda"))
        torch.cuda.synchronize()
        return results

    same_as_eager(program)


def test_backward_returns_to_the_stream_of_each_forward_op():
    def program():
        model, side = classifier("cuda"), torch.cuda.Stream()
        middle = model[:3](images("cuda"))
        wait_stream(side)
        with torch.cuda.stream(side):
            stall()
            branch = middle * 2
        torch.cuda.default_stream().wait_stream(side)
        model[3:](branch + middle).square().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    check(program, expect={"hidden_convs": 4}, tolerance=CLOSE)


SYNCHRONISATIONS = {
    "synchronize": torch.cuda.synchronize,
    "accelerator.synchronize": torch.accelerator.synchronize,
    "Stream.synchronize": lambda: torch.cuda.current_stream().synchronize(),
    "Stream.query": lambda: torch.cuda.current_stream().query(),
    "Stream.record_event": lambda: torch.cuda.current_stream().record_event(),
    "Event.record": lambda: torch.cuda.Event(enable_timing=True).record(),
    "torch.Event.record": lambda: torch.Event("cuda").record(),
    "torch.Stream.synchronize": lambda: torch.accelerator.current_stream().synchronize(),
    "torch.Stream.query": lambda: torch.accelerator.current_stream().query(),
    "torch.Stream.wait_stream": lambda: torch.Stream("cuda").wait_stream(torch.accelerator.current_stream()),
}


@pytest.mark.parametrize("call", SYNCHRONISATIONS)
def test_timings_include_the_work_asked_for_before_them(call):
    with eagerlayout.enable():
        x = pending("cuda")
        SYNCHRONISATIONS[call]()
        assert state_of(x) == "stored" and eagerlayout.stats().launches == 1


def ordered_by_synchronising(side):
    torch.cuda.synchronize()


@pytest.mark.parametrize("order", [ordered_by_synchronising, wait_stream])
def test_address_taken_after_synchronising_is_ready_for_any_stream(order):
    side = torch.cuda.Stream()
    # A first round waits for compilation and allocation, which hides a race.
    for _ in range(3):
        with eagerlayout.enable():
            x = hidden("cuda")
            order(side)
            stall()
            address = x.data_ptr()
        with torch.cuda.stream(side):
            seen = read_floats(address, x.numel(), "cuda")
        torch.cuda.synchronize()
        assert torch.equal(seen, x.flatten())


@pytest.mark.parametrize("order", [ordered_by_synchronising, wait_stream])
def test_two_streams_read_a_hidden_tensor_after_the_block(order):
    side = torch.cuda.Stream()
    # A first round waits for compilation and allocation, which hides a race.
    for _ in range(3):
        with eagerlayout.enable():
            x = hidden("cuda")
        order(side)
        stall()
        first = x + 1
        with torch.cuda.stream(side):
            second = x + 1
        torch.cuda.synchronize()
        assert torch.equal(first, second)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_the_wait_for_an_address_is_not_reported_as_the_programs():
    with eagerlayout.enable():
        x = hidden("cuda")
        torch.cuda.synchronize()
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert x.data_ptr()
        finally:
            torch.cuda.set_sync_debug_mode("default")


def test_only_a_storages_first_address_costs_a_wait():
    with eagerlayout.enable():
        x = hidden("cuda")
        x.data_ptr()
        x.add_(hidden("cuda"))
        torch.cuda._sleep(500_000_000)
        x.data_ptr()
        assert not torch.cuda.current_stream().query()


@pytest.mark.parametrize(
    "use", [lambda gpu: torch.empty(1, device=gpu), lambda gpu: pending("cuda").to(gpu)], ids=["empty", "to"]
)
def test_gpu_that_does_not_exist_raises_eagers_error(use):
    def program():
        return pending("cuda").tolist(), raised(lambda: use(f"cuda:{torch.cuda.device_count()}"))

    same_as_eager(program)


def test_pinned_buffer_may_be_refilled_once_its_copy_is_done():
    def program():
        staging, results = torch.empty(512).pin_memory(), []
        for value in range(3):
            staging.fill_(value)
            results.append(staging.to("cuda", non_blocking=True) * 2 + pending("cuda").flatten())
            torch.cuda.current_stream().record_event().synchronize()
        return results

    same_as_eager(program)


@pytest.mark.parametrize("make", LAZY)
def test_non_blocking_copies_reach_the_host(make):
    def program():
        staging = plain("cpu").pin_memory()
        reader = staging * 2
        stall()
        staging.copy_(make("cuda"), non_blocking=True)
        fresh = make("cuda").to("cpu", non_blocking=True)
        torch.cuda.synchronize()
        return reader, staging + 1, fresh + 1, fresh.is_pinned()

    same_as_eager(program)
