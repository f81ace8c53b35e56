"""Work lands on its tensors' GPU, whichever is current, and each GPU has caches of its own."""

import pytest
import torch

import eagerlayout
from tests import processes
from tests.fuzz.worker import try_seed
from tests.lazy import LAZY, expect_state, pending, plain, same_as_eager
from tests.networks import classifier, conv_and_norm, images, labels, loss_of
from tests.support import CLOSE, HALF, assert_same, check, raised

GPUS = ["cuda:0", "cuda:1"]

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices"),
]


@pytest.mark.parametrize("make", LAZY)
@pytest.mark.parametrize("current", GPUS)
def test_current_device_may_differ_from_the_tensors(forced, current, make):
    def program():
        with torch.cuda.device(current):
            sums = [expect_state(make(gpu) + pending(gpu), "pending") for gpu in GPUS]
            return sums, [each.sum() for each in sums], torch.cuda.current_device()

    same_as_eager(program)


@pytest.mark.parametrize("make", LAZY)
def test_raw_access_after_the_block_restores_on_the_tensors_gpu(forced, make):
    torch.manual_seed(0)
    want = make("cuda:1")
    torch.manual_seed(0)
    with eagerlayout.enable():
        got = make("cuda:1")
    assert got.untyped_storage().device == want.device
    assert_same(got, want)


@pytest.mark.parametrize("make", LAZY)
@pytest.mark.parametrize("target", ["cuda", *GPUS])
@pytest.mark.parametrize("current", GPUS)
def test_copies_between_gpus(forced, current, target, make):
    def program():
        with torch.cuda.device(current):
            moved = [make(gpu).to(target, torch.float64) * 2 for gpu in GPUS]
            return moved, [make(target).copy_(make(gpu)) + 1 for gpu in GPUS]

    same_as_eager(program)


def test_reader_keeps_the_values_that_another_gpu_overwrites(forced):
    def program():
        x = plain("cuda:1")
        reader = expect_state(x * 2, "pending")
        return reader, x.copy_(pending("cuda:0"))

    same_as_eager(program)


@pytest.mark.parametrize(
    "op",
    [
        torch.add,
        torch.Tensor.mul_,
        torch.conv2d,
        lambda x, y: torch.cat([x, y]),
        lambda x, y: x * y.sum(),
        lambda x, y: torch.layer_norm(x, [4], y[0, 0, 0]),
    ],
)
def test_operands_on_different_gpus_raise_eagers_error(forced, op):
    def program():
        error = raised(lambda: op(*map(pending, GPUS)))
        assert error
        return error

    same_as_eager(program)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("current", GPUS)
def test_each_gpu_trains_and_folds(forced, current, autocast):
    def on(gpu):
        model, folded = classifier(gpu), conv_and_norm(gpu)
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = loss_of(model, gpu)
            with torch.no_grad():
                output = folded(images(gpu)).relu()
        loss.backward()
        return loss, output, [parameter.grad for parameter in model.parameters()]

    with torch.cuda.device(current):
        expect = {"launches": bool, "hidden_convs": bool, "folds": bool}
        check(lambda: [on(gpu) for gpu in GPUS], expect=expect, tolerance=HALF if autocast else CLOSE)


def test_model_split_over_two_gpus(forced):
    def program():
        model = classifier()
        first, second = model[:3].to("cuda:0"), model[3:].to("cuda:1")
        logits = second(first(images("cuda:0")).to("cuda:1"))
        torch.nn.functional.cross_entropy(logits, labels("cuda:1")).backward()
        return logits, [parameter.grad for parameter in model.parameters()]

    check(program, expect="launches", tolerance=CLOSE)


def test_kernels_compiled_in_the_background_serve_each_gpu():
    inputs = [plain(gpu, (512, 1024)) for gpu in GPUS]

    def program():
        return [(x * 3 - 7).relu() for x in inputs]

    with eagerlayout.enable():
        cold = program()
    eagerlayout.wait_for_kernels()
    assert_same(cold, program())
    check(program, expect={"launches": len(GPUS), "replays": 0})


def test_transfer_to_a_side_stream_is_not_given_memory_that_a_deferred_read_needs(forced):
    side, source = torch.cuda.Stream(1), torch.ones(1 << 20, device="cuda:0")
    # A first round waits for compilation and allocation, which hides a race.
    for _ in range(3):
        with torch.cuda.stream(side):
            x = torch.zeros(1 << 20, device="cuda:1")
        torch.cuda.synchronize(1)
        with eagerlayout.enable():
            reader = expect_state(x + 1, "pending")
            # Eager has read `x` once this returns.
            plain("cuda:1").tolist()
            del x
            with torch.cuda.device(1):
                torch.cuda._sleep(200_000_000)
            reader.roll(1)
            with torch.cuda.stream(side):
                source.to("cuda:1")
        assert reader.max().item() == 1


def test_gpu_that_the_program_does_not_use_gets_no_context():
    script = """
        import torch, eagerlayout

        x = torch.ones(9, device="cuda:1")
        with torch.cuda.device(1):
            side = torch.cuda.Stream()
        with eagerlayout.enable():
            y = x * 2
        with torch.cuda.device(1):
            torch.cuda.set_stream(side)
        with eagerlayout.enable():
            y + 1
        assert eagerlayout.stats().launches > 0 and not torch._C._cuda_hasPrimaryContext(0)
    """
    processes.run_python(script, EAGERLAYOUT_FORCE=1)


def test_gpu_whose_context_another_thread_made_gets_its_own_memory():
    """Torch then reports that GPU as current, without having told CUDA."""
    script = """
        import torch, eagerlayout
        from concurrent.futures import ThreadPoolExecutor

        torch.ones(1, device="cuda:1")
        x = ThreadPoolExecutor().submit(torch.ones, 1 << 24, device="cuda:0").result()
        with eagerlayout.enable():
            y = x * 2
        assert eagerlayout.stats().launches > 0 and y.min().item() == 2
    """
    processes.run_python(script, EAGERLAYOUT_FORCE=1)


def test_fuzzed_programs_on_a_gpu_that_is_not_current(forced):
    differences, counters = zip(*(try_seed(seed, "cuda:1", "forced") for seed in range(12)), strict=True)
    assert not any(differences)
    assert any(each["launches"] for each in counters)
