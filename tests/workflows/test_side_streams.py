"""Work on any of torch's streams is optimised, and streams wait for one another only where they must."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import eagerlayout
from tests.gpu_work import stall, wait_stream
from tests.lazy import LAZY, SHAPE, expect_state, hidden, pending, plain, same_as_eager
from tests.networks import classifier, conv_and_norm, images, loss_of
from tests.support import CLOSE, assert_same, check, state_of

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("forced")]

HALF_A_SECOND = 1_000_000_000


def wait_unseen():
    assert ctypes.CDLL("libcuda.so.1").cuCtxSynchronize() == 0


def on_a_side_stream(program):
    def moved():
        wait_stream(side := torch.cuda.Stream())
        with torch.cuda.stream(side):
            result = program()
        torch.cuda.current_stream().wait_stream(side)
        return result

    return moved


def train():
    model = classifier("cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(model, "cuda").backward()
        optimizer.step()
    return model.state_dict()


@torch.no_grad()
def infer():
    net = conv_and_norm("cuda")
    return [net(images("cuda")).relu().sum(0) for _ in range(3)]


@pytest.mark.parametrize("program", [train, infer])
def test_side_stream_gets_what_the_default_one_does(program):
    usual = check(program, expect="launches", tolerance=CLOSE)
    expect = {name: getattr(usual, name) for name in ("launches", "hidden_convs", "folds")}
    check(on_a_side_stream(program), expect=expect, tolerance=CLOSE)


@pytest.mark.parametrize("swapped", [False, True])
def test_one_stream_neither_flushes_nor_waits_for_another(swapped):
    weight, streams = plain("cuda"), [torch.cuda.default_stream(), torch.cuda.Stream()]
    slow, quick = reversed(streams) if swapped else streams
    # The process's first use of a side stream flushes, if a value was read before it.
    on_a_side_stream(lambda: None)()
    # The first round loads the kernels, which waits for the whole GPU.
    for cycles in (1, HALF_A_SECOND):
        torch.cuda.synchronize()
        with eagerlayout.enable():
            with torch.cuda.stream(slow):
                torch.cuda._sleep(cycles)
                (weight * 3).cumsum(0)
                waiting = weight * 2
            with torch.cuda.stream(quick):
                assert expect_state(weight + 1, "pending").sum().item() is not None
                quick.record_event().synchronize()
            assert state_of(waiting) == "pending"
            is_still_busy = not torch._C._CudaStreamBase.query(slow)
    assert is_still_busy


def test_prefetch_waits_only_for_the_step_that_read_its_buffer():
    buffers, side = [plain("cuda") for _ in range(2)], torch.cuda.Stream()
    for cycles in (1, HALF_A_SECOND):
        torch.cuda.synchronize()
        with eagerlayout.enable():
            first, first_done = buffers[0] * 2, torch.cuda.current_stream().record_event()
            torch.cuda._sleep(cycles)
            second, second_done = buffers[1] * 2, torch.cuda.current_stream().record_event()
            with torch.cuda.stream(side):
                side.wait_event(first_done)
                buffers[0].fill_(7)
                side.synchronize()
            is_still_busy = not second_done.query()
    assert is_still_busy and state_of(first) == state_of(second) == "stored"


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("is_evaluated_first", [False, True])
@pytest.mark.parametrize("hazard", ["overwrite", "read a write", "reuse freed memory", *LAZY])
def test_streams_that_another_library_ordered(hazard, is_evaluated_first, swapped):
    def program():
        streams = [torch.cuda.default_stream(), torch.cuda.Stream()]
        first, second = reversed(streams) if swapped else streams
        with torch.cuda.stream(second):
            x = plain("cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(first):
            y = hazard("cuda") if callable(hazard) else x.mul_(3) if hazard == "read a write" else x * 2
            wait_unseen()
            stall()
            if is_evaluated_first:
                y.cumsum(0)
        with torch.cuda.stream(second):
            if hazard == "overwrite":
                x.zero_()
            del x
            result = [plain("cuda") for _ in range(4)], y + 1 if hazard not in ("overwrite",) else None
        torch.cuda.synchronize()
        return result, y

    same_as_eager(program)


@pytest.mark.parametrize("make", [pending, hidden])
def test_late_work_does_not_take_memory_that_another_stream_still_reads(make):
    def program():
        wait_stream(side := torch.cuda.Stream())
        with torch.cuda.stream(side):
            batch = torch.rand(SHAPE, device="cuda").cumsum(0)
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.stream(side):
            upcoming = make("cuda")
        stall()
        result = batch.sort().values.clone()
        del batch
        with torch.cuda.stream(side):
            upcoming.data_ptr()
        torch.cuda.synchronize()
        return result, upcoming

    same_as_eager(program)


def test_freeing_a_recorded_tensor_does_not_stall_its_own_stream():
    side = torch.cuda.Stream()
    for cycles in (1, HALF_A_SECOND):
        torch.cuda.synchronize()
        with eagerlayout.enable():
            x = pending("cuda")
            wait_stream(side)
            with torch.cuda.stream(side):
                torch.cuda._sleep(cycles)
                x.cumsum(0)
            x.record_stream(side)
            del x
            pending("cuda").sum().item()
            is_still_busy = not side.query()
    assert is_still_busy


def test_a_prefetched_batch_is_ready_in_the_layout_that_the_program_chose():
    def program():
        with torch.cuda.stream(side := torch.cuda.Stream()):
            batch = pending("cuda").contiguous(memory_format=torch.channels_last)
        torch.cuda.current_stream().wait_stream(side)
        batch.record_stream(torch.cuda.current_stream())
        return batch

    check(program, expect={"launches": 1, "restores": 0})


@torch.no_grad()
def test_threads_serve_one_model_on_their_own_streams():
    net, batches = conv_and_norm("cuda"), [images("cuda") for _ in range(4)]
    want = [(net(batch).relu() * 2).sum(0).cpu() for batch in batches]
    ready = threading.Barrier(len(batches))

    def serve(batch):
        with eagerlayout.enable(), torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
            ready.wait()
            return [expect_state(net(batch).relu() * 2, "pending").sum(0).cpu() for _ in range(50)]

    with ThreadPoolExecutor(len(batches)) as threads:
        for results, expected in zip(threads.map(serve, batches), want, strict=True):
            assert_same(results, [expected.clone() for _ in results], **CLOSE)
    assert eagerlayout.stats().folds == 200


def test_streams_have_workspaces_of_their_own():
    def program():
        inputs, sums = [plain("cuda", (1 << 18, 8)) for _ in range(4)], []
        streams = [torch.cuda.Stream() for _ in inputs]
        stall()
        for stream in streams:
            wait_stream(stream)
        for _ in range(5):
            for x, stream in zip(inputs, streams, strict=True):
                with torch.cuda.stream(stream):
                    sums.append((x * 2).sum(0).cumsum(0))
        torch.cuda.synchronize()
        return sums

    same_as_eager(program)


@torch.no_grad()
def test_a_new_stream_for_each_call_keeps_one_copy_of_the_weights():
    net, x = conv_and_norm("cuda"), images("cuda")

    def allocated_after(calls):
        with eagerlayout.enable():
            for _ in range(calls):
                on_a_side_stream(lambda: net(x).relu().sum().item())()
        torch.cuda.synchronize()
        eagerlayout.runtime.process.current().extension.sweep()
        return torch.cuda.memory_allocated()

    assert allocated_after(3) == allocated_after(20)


@pytest.mark.parametrize("how", ["handle taken", "external"])
def test_another_librarys_stream_runs_as_stock_eager(how):
    stream, owner = torch.cuda.Stream(), torch.cuda.Stream()
    with eagerlayout.enable():
        with torch.cuda.stream(stream):
            earlier = hidden("cuda")
        if how == "external":
            stream = torch.cuda.ExternalStream(owner.cuda_stream)
        else:
            assert stream.cuda_stream and state_of(earlier) == "plain"
        with torch.cuda.stream(stream):
            assert state_of(plain("cuda") * 2) == "plain"
        pending("cuda")
    torch.cuda.synchronize()
