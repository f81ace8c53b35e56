"""CUDA streams, events and graphs order deferred work as they order eager's."""

import pytest
import torch

import eagerlayout
from tests.idle_mode import IdleMode
from tests.lazy import LAZY, expect_state, hidden, pending, plain, same_as_eager
from tests.networks import classifier, conv_and_norm, images, labels
from tests.raw_memory import read_floats
from tests.support import CLOSE, assert_same, check, raised, state_of

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("forced")]


def stall():
    """Keeps the current stream busy for some milliseconds, so that a missing wait loses its race."""
    torch.cuda._sleep(20_000_000)


def wait_stream(side):
    side.wait_stream(torch.cuda.default_stream())


def wait_event(side):
    side.wait_event(torch.cuda.default_stream().record_event())


def wait_generic_event(side):
    event = torch.Event("cuda")
    event.record()
    event.wait(side)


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


def test_nothing_is_deferred_on_a_side_stream():
    with eagerlayout.enable():
        x, side = pending("cuda"), torch.cuda.Stream()
        wait_stream(side)
        with torch.cuda.stream(side):
            assert state_of(x * 2) == "plain"
        side.synchronize()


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


def warmed_up(step):
    side = torch.cuda.Stream()
    wait_stream(side)
    with torch.cuda.stream(side):
        for _ in range(2):
            step()
    torch.cuda.default_stream().wait_stream(side)


@pytest.mark.parametrize("make", [plain, pending, hidden])
def test_graph_replays_read_and_write_their_static_tensors(make):
    def program():
        x, graph, readers = make("cuda"), torch.cuda.CUDAGraph(), []
        with torch.cuda.graph(graph):
            y = x * 2 + 1
            x.add_(1)
        for _ in range(3):
            x.copy_(pending("cuda"))
            readers.append(x * 2)
            graph.replay()
            readers.append(y * 2)
        return readers, x

    same_as_eager(program)


@pytest.mark.parametrize("writer", ["a graph", "an op under another mode"])
def test_side_stream_waits_for_a_read_that_was_launched_late(writer):
    x, side, graph = plain("cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.zero_()
    # A first round waits for compilation and allocation, which hides a race.
    for _ in range(3):
        x.fill_(1)
        with eagerlayout.enable():
            reader = expect_state(x + 1, "pending")
            wait_generic_event(side)
            stall()
            reader.roll(1)
            with torch.cuda.stream(side):
                if writer == "a graph":
                    graph.replay()
                else:
                    with IdleMode():
                        x.zero_()
        torch.cuda.synchronize()
        assert reader.min().item() == 2


def test_folding_sees_the_weights_that_a_graph_trains():
    def program():
        model, x, target = classifier("cuda"), images("cuda"), labels("cuda")
        optimizer, graph = torch.optim.SGD(model.parameters(), lr=0.1), torch.cuda.CUDAGraph()

        def step():
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), target).backward()
            optimizer.step()

        warmed_up(step)
        with torch.cuda.graph(graph):
            step()
        scores = []
        for _ in range(3):
            graph.replay()
            with torch.no_grad():
                scores.append(model.eval()(x))
        return scores

    check(program, expect="folds", tolerance=CLOSE, repeats=1)


@torch.no_grad()
def test_graph_captured_after_folding_reads_the_live_weights():
    net, x, graph = conv_and_norm("cuda"), images("cuda"), torch.cuda.CUDAGraph()
    with eagerlayout.enable():
        net(x).tolist()
        warmed_up(lambda: net(x))
        with torch.cuda.graph(graph):
            y = net(x)
        net[0].weight.neg_()
        graph.replay()
    assert_same(y, net(x), **CLOSE)
    assert eagerlayout.stats().folds == 1


def test_runtime_is_back_on_after_a_capture_that_raised():
    with eagerlayout.enable():
        x = pending("cuda")
        with pytest.raises(KeyError), torch.cuda.graph(torch.cuda.CUDAGraph()):
            x.neg()
            raise KeyError
        assert state_of(x * 2) == "pending"
