"""A CUDA graph that the program captures records our kernels, and replays as eager's would."""

import contextlib
import gc
import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import eagerlayout
from eagerlayout.codegen.triton import loops
from tests.gpu_work import finish_capture, kernels_in, stall, wait_generic_event, warmed_up
from tests.idle_mode import IdleMode
from tests.lazy import LAZY, expect_state, hidden, pending, plain, same_as_eager
from tests.networks import CHANNELS, classifier, conv, conv_and_norm, eval_norm, images, labels
from tests.processes import run_python
from tests.support import CLOSE, EXACT, assert_same, check, state_of

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("forced")]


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
    assert eagerlayout.stats().folds == 2


def test_runtime_is_back_on_after_a_capture_that_raised():
    with eagerlayout.enable():
        x = pending("cuda")
        with pytest.raises(KeyError), torch.cuda.graph(torch.cuda.CUDAGraph()):
            x.neg()
            raise KeyError
        assert state_of(x * 2) == "pending"


def captured(step, **options):
    warmed_up(step)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        result = step()
    return graph, result


def test_replay_runs_one_fused_kernel():
    x = plain("cuda")
    with eagerlayout.enable():
        graph, y = captured(lambda: (x * 2 + 1).relu() - 3)
    x.neg_()
    (name,) = kernels_in(graph.replay)
    assert name.startswith("fused_")
    assert_same(y, (x * 2 + 1).relu() - 3, **EXACT)


@pytest.mark.parametrize("make", LAZY)
def test_tensor_that_outlives_the_capture_has_eagers_layout(make):
    def program():
        graph = torch.cuda.CUDAGraph()
        warmed_up(lambda: make("cuda") + 0)
        with torch.cuda.graph(graph):
            y = make("cuda")
        expect_state(y, "plain")
        finish_capture()
        seen = []
        for _ in range(2):
            graph.replay()
            seen.append(y.clone())
        return seen

    same_as_eager(program)


@pytest.mark.parametrize("times_algorithms", [False, True])
@pytest.mark.parametrize("warms_up_inside", [False, True])
def test_captured_training_step_learns_as_eagers(monkeypatch, times_algorithms, warms_up_inside):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", times_algorithms)

    def program():
        model, x, target = classifier("cuda"), images("cuda", batch=3), labels("cuda", batch=3)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=0.1, capturable=True)

        def step():
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), target)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            return loss.detach()

        with contextlib.nullcontext() if warms_up_inside else eagerlayout.disable():
            warmed_up(step)
        graph, losses = torch.cuda.CUDAGraph(), []
        eagerlayout.reset_stats()
        with torch.cuda.graph(graph):
            loss = step()
        for _ in range(4):
            x.copy_(images("cuda", batch=3))
            graph.replay()
            losses.append(loss.clone())
        return losses, model.state_dict(), [parameter.grad for parameter in model.parameters()]

    check(program, expect={"launches": bool, "hidden_convs": 4, "replays": 0}, tolerance=CLOSE)


def test_graphed_callable_trains_as_eagers():
    def program():
        model, target = classifier("cuda"), labels("cuda")
        graphed = torch.cuda.make_graphed_callables(model, (images("cuda"),))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            F.cross_entropy(graphed(images("cuda")), target).backward()
            optimizer.step()
        return model.state_dict()

    check(program, expect="hidden_convs", tolerance=CLOSE)


@pytest.mark.parametrize("draw", [lambda x: F.dropout(x * 2, 0.5) + 1, lambda x: torch.rand_like(x) + x])
def test_each_replay_draws_eagers_numbers(draw):
    def program():
        x, seen = plain("cuda"), []
        graph, y = captured(lambda: draw(draw(x)))
        finish_capture()
        for _ in range(3):
            graph.replay()
            seen += [y.clone(), draw(x)]
        assert not torch.equal(seen[0], seen[2])
        return seen

    check(program, expect="launches", tolerance=EXACT)


def test_captured_dropout_is_fused():
    x = plain("cuda")
    with eagerlayout.enable():
        graph, _ = captured(lambda: F.dropout(x * 2, 0.5) + 1)
    assert not [name for name in kernels_in(graph.replay) if "native" in name and "dropout" in name]


def layers(count):
    return nn.Sequential(
        *(part for _ in range(count) for part in (conv("cuda"), eval_norm("cuda"), nn.SiLU()))
    )


@torch.no_grad()
def test_graph_refreshes_its_weights_in_a_few_launches():
    net, x = layers(40), images("cuda")
    with eagerlayout.enable():
        graph, y = captured(lambda: net(x))
    net.load_state_dict(layers(40).state_dict())
    fused = [name for name in kernels_in(graph.replay) if name.startswith("fused_")]
    assert len(fused) < 50
    assert_same(y, net(x), **CLOSE)


@torch.no_grad()
def test_graph_outlives_a_layer_that_only_its_warm_up_used():
    body, x = layers(3), images("cuda")
    with eagerlayout.enable():
        head = nn.Sequential(
            nn.Conv2d(CHANNELS, 1 << 16, 3, device="cuda"), eval_norm("cuda", channels=1 << 16)
        )
        for _ in range(3):
            head(body(x)).sum().item()
        graph, y = captured(lambda: body(x))
    del head
    gc.collect()
    torch.cuda.empty_cache()
    graph.replay()
    assert_same(y, body(x), **CLOSE)


def test_graphs_that_share_a_pool_keep_their_own_workspaces():
    def program():
        x, pool = plain("cuda", (1 << 16, 8)), torch.cuda.graph_pool_handle()
        first, sums = captured(lambda: (x * 2).sum(0), pool=pool)
        second, total = captured(lambda: x.repeat(8, 1).cumsum(1).sum(), pool=pool)
        seen = []
        for _ in range(3):
            x.copy_(plain("cuda", x.shape))
            first.replay()
            seen.append(sums.clone())
            second.replay()
            seen.append(total.clone())
        return seen

    check(program, expect="launches", tolerance=EXACT)


@pytest.mark.parametrize("make", LAZY)
def test_capture_forks_and_joins_streams(make):
    def program():
        side = torch.cuda.Stream()

        def step():
            origin, x = torch.cuda.current_stream(), make("cuda")
            side.wait_stream(origin)
            with torch.cuda.stream(side):
                stall()
                y, kept = expect_state(x * 2, "pending"), hidden("cuda")
            origin.wait_stream(side)
            return y + x, kept

        graph, results = captured(step)
        graph.replay()
        return [each.clone() for each in results]

    same_as_eager(program)


@pytest.mark.parametrize("mode", ["global", "thread_local"])
def test_other_threads_stay_optimised_during_a_capture(mode):
    x, side, graph, seen = plain("cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph(), []

    def serve(scale):
        with eagerlayout.enable(), torch.cuda.stream(side):
            seen.append(expect_state(scale(x * 2), "pending"))

    # The allocator then has memory for that stream.
    serve(torch.neg)
    with eagerlayout.enable(), torch.cuda.graph(graph, capture_error_mode=mode):
        y = expect_state(x + 5, "pending")
        thread = threading.Thread(target=serve, args=(lambda value: value.abs().square(),))
        thread.start()
        thread.join()
    graph.replay()
    torch.cuda.synchronize()
    assert_same((seen[1], y), ((x * 2).square(), x + 5), **EXACT)


def test_an_old_graph_is_not_collected_during_a_capture():
    x = plain("cuda")
    with eagerlayout.enable():
        cycle = [captured(lambda: x.cumsum(0))]
        cycle.append(cycle)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            del cycle
            assert not gc.isenabled()
            y = x * 3 + 2
    graph.replay()
    assert gc.isenabled() and torch.equal(y, x * 3 + 2)


def test_work_before_a_stream_joins_the_capture_runs_once():
    def program():
        x, side, graph = plain("cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="relaxed"):
            origin = torch.cuda.current_stream()
            with torch.cuda.stream(side):
                table = expect_state(x * 2, "pending")
                side.wait_stream(origin)
                y = table + 1
            origin.wait_stream(side)
        torch.cuda.synchronize()
        x.zero_()
        graph.replay()
        return table, y

    same_as_eager(program)


def test_capture_after_one_that_ran_out_of_memory():
    x = plain("cuda", (1 << 20,))
    with eagerlayout.enable():
        with pytest.raises(torch.OutOfMemoryError), torch.cuda.graph(torch.cuda.CUDAGraph()):
            kept = x[:, None] * x[None, :]
        assert torch.cuda.current_stream() == torch.cuda.default_stream()
        del kept
        graph, y = captured(lambda: x * 2 + 1)
    graph.replay()
    assert torch.equal(y, x * 2 + 1)
    assert eagerlayout.stats().launches and not eagerlayout.stats().replays


def failed_capture():
    weight, graph = torch.ones(1 << 16, device="cuda"), torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    with eagerlayout.enable(), torch.cuda.stream(stream):
        graph.capture_begin()
        y = expect_state(weight * 2, "pending")
        weight.add_(1)
        with pytest.raises(RuntimeError), torch._C._DisableTorchDispatch():
            torch._C._CudaStreamBase.synchronize(stream)
        with pytest.raises(RuntimeError):
            graph.capture_end()
        assert state_of(y) == "plain"
        assert weight.tolist() == [1] * weight.numel()


def capture_without_a_warm_up():
    x, graph = torch.randn(1 << 20, device="cuda"), torch.cuda.CUDAGraph()
    with eagerlayout.enable(), torch.cuda.graph(graph):
        y = (x * 3 - 1).relu() * 5
    graph.replay()
    assert (eagerlayout.stats().launches, eagerlayout.stats().replays) == (1, 0)
    assert torch.equal(y, (x * 3 - 1).relu() * 5)


def block_inside_a_capture():
    x, graph = torch.randn(1 << 20, device="cuda"), torch.cuda.CUDAGraph()
    double = eagerlayout.enable(lambda: x * 2 + 1)
    double()
    eagerlayout.reset_stats()
    with torch.cuda.graph(graph):
        y = double().neg()
    x.neg_()
    graph.replay()
    assert eagerlayout.stats().launches == 1
    assert torch.equal(y, -(x * 2 + 1))


def dropout_whose_kernel_does_not_compile():
    def program():
        dtypes = torch.float32, torch.float16, torch.bfloat16
        inputs = [torch.randn(1031, 8, 649, device="cuda", dtype=dtype) for dtype in dtypes]
        graph, seen = torch.cuda.CUDAGraph(), []
        with torch.cuda.graph(graph):
            outputs = [F.dropout(x * 2, 0.3) for x in inputs]
        finish_capture()
        # The offset's high word counts too.
        torch.cuda.default_generators[0].set_offset(2**34 - 8)
        for _ in range(2):
            graph.replay()
            seen += [y.clone() for y in outputs]
        assert not torch.equal(seen[0], seen[len(dtypes)])
        return seen

    with mock.patch.object(loops, "generate", side_effect=ValueError("planted")):
        check(program, expect={"launches": 0, "replays": bool}, tolerance=EXACT, seed=2**63 + 2**40 + 5)


def compiled_with_graphs():
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)).cuda()
    compiled = torch.compile(model, mode="reduce-overhead")
    for step in range(8):
        x = torch.randn(32 << step % 2, 64, device="cuda")
        want = torch.autograd.grad((model(x * 2) + 1).square().mean(), model[0].weight)
        with eagerlayout.enable():
            got = torch.autograd.grad((compiled(x * 2) + 1).square().mean(), model[0].weight)
        torch.testing.assert_close(got, want, **CLOSE)
    assert eagerlayout.stats().launches
    with eagerlayout.enable(), torch.no_grad():
        for _ in range(1500):
            output = compiled(x := torch.randn(32, 64, device="cuda"))
            total = (output * 2 + 1).sum().item()
    assert total == pytest.approx((model(x) * 2 + 1).sum().item(), rel=1e-3)


@pytest.mark.parametrize(
    "case",
    [
        failed_capture,
        capture_without_a_warm_up,
        block_inside_a_capture,
        dropout_whose_kernel_does_not_compile,
        compiled_with_graphs,
    ],
)
def test_with_default_settings_in_a_new_process(case):
    run_python(f"from {__name__} import {case.__name__} as case; case()", EAGERLAYOUT_FORCE=0)
