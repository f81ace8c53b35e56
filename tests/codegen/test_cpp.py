"""The loops, tasks and vector helpers of C++ kernels. Tests marked `on_every_backend` cover the ops."""

import ctypes
import itertools
import math
import mmap
import sys

import pytest
import torch
import torch.nn.functional as F

import eagerlayout
from tests import processes
from tests.support import CLOSE, EXACT, check

pytestmark = pytest.mark.usefixtures("cpu_kernels")

KERNELS_ONLY = {"launches": bool, "replays": 0}
# Around each vector width.
LENGTHS = (2, 3, 4, 7, 8, 15, 16, 17, 33, 100)


@pytest.fixture(params=[1, 3], ids=["one thread", "three threads"])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def moments(x, dim):
    return (*torch.var_mean(x * 1, dim), (x * 1).amax(dim), (x * 1).sum(dim))


def norm_gradients(x):
    weight, bias, leaf = (each.clone().requires_grad_() for each in (x[0], x[1], x))
    return torch.autograd.grad(F.layer_norm(leaf, x.shape[1:], weight, bias), (leaf, weight, bias), x.flip(0))


# Each takes a length. The other sizes make it worth several tasks, which then start in the middle of a run.
LOOPS = {
    "flat": lambda n: (lambda x: x * 2 + 1, (7001 * n,)),
    "nested": lambda n: (lambda x: x * x[:, :1, :, :1] + x[:1, :, :1], (11, 23, 29, n)),
    "strided": lambda n: (lambda x: x[:, ::2] * x[:, 1::2], (5003, 2 * n)),
    "transposed": lambda n: (lambda x: (x.mT * 2).contiguous(), (13, 301, n + 8)),
    "transposed pieces": lambda n: (lambda x: torch.cat([x.mT, x.mT * 2], 2) + 1, (13, 150, n + 8)),
    "padded": lambda n: (lambda x: F.pad(x + 1, (3, 18, 1, 0), value=5.0)[:, ::2] * 2, (2003, n)),
    "rows": lambda n: (lambda x: (x * 1).softmax(-1), (7001, n)),
    "strided rows": lambda n: (lambda x: (x[:, :n] + x[:, ::2]).softmax(-1), (7001, 2 * n)),
    "nested rows": lambda n: (lambda x: moments(x, (0, 2)), (101, 67, n)),
    "split rows": lambda n: (lambda x: moments(x, (0, 2)), (70_001 // n + 1, 2, n)),
    "columns": lambda n: (lambda x: (x * 1).softmax(1), (1001, 9, n)),
    "split columns": lambda n: (lambda x: moments(x, 1), (3, 2003, n)),
    "many split columns": lambda n: (lambda x: moments(x, 0), (131, 2100 + n)),
    "sums of rows": lambda n: (norm_gradients, (5003, n + 2)),
}


@pytest.mark.parametrize("name", LOOPS)
def test_loops_cover_every_length(name, threads):
    for length in LENGTHS:
        program, shape = LOOPS[name](length)
        x = torch.randn(shape)
        tolerance = {"rtol": 1e-3, "atol": 5e-3} if name == "sums of rows" else {"rtol": 1e-4, "atol": 1e-3}
        check(lambda: program(x), expect=KERNELS_ONLY, tolerance=tolerance, repeats=1)  # noqa: B023


def test_new_sizes_and_alignments_compile_nothing():
    def program(rows, length, offset):
        x = torch.randn(rows * length + offset)[offset:].view(rows, length)
        check(
            lambda: F.layer_norm(x * 3, [length]).tanh(), expect={"launches": 1}, tolerance=CLOSE, repeats=1
        )

    program(5, 32, 0)
    for sizes in [(7, 33, 1), (100, 9, 0), (40, 9000, 3)]:
        program(*sizes)
        assert eagerlayout.stats().plans_built == 0


def sources_of(program):
    with eagerlayout.explain() as report:
        check(program, expect=KERNELS_ONLY, tolerance=CLOSE, repeats=1)
    return "".join(report.kernels.values())


def test_a_later_pass_does_not_gather_again():
    x, index = torch.randn(300, 70), torch.randint(70, (1, 50)).expand(300, 50)
    source = sources_of(lambda: x.gather(1, index).trunc().softmax(-1))
    assert source.count("load_gathered") == 1


@pytest.mark.parametrize("length", [2, 3, 7])
def test_vectors_do_not_lie_along_a_short_loop(length):
    x = torch.randn(1001, length)
    for program in lambda: (x * x[0]).floor(), lambda: x.ceil().log_softmax(1):
        source = sources_of(program)
        assert "x0 += kLanes" in source and "++r0" in source


def fenced(dtype):
    """A page between two that may not be touched."""
    pages = mmap.mmap(-1, 3 * mmap.PAGESIZE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    for page in (0, 2):
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(start + page * mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
        )
    whole = torch.frombuffer(pages, dtype=dtype, count=mmap.PAGESIZE // dtype.itemsize, offset=mmap.PAGESIZE)
    return whole.copy_(torch.arange(len(whole)) % 7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.uint8], ids=str)
def test_no_tile_touches_memory_beyond_a_tensor(dtype):
    whole = fenced(dtype)
    for x in whole[: 19 * 21].view(19, 21), whole[-19 * 21 :].view(19, 21):
        assert "Tile<" in sources_of(lambda: torch.ones(21, 19, dtype=dtype).maximum(x.T))  # noqa: B023


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.uint8], ids=str)
def test_no_lane_touches_memory_beyond_a_tensor(dtype):
    whole = fenced(dtype)
    for length, at_end in itertools.product((3, 21), (False, True)):
        x, y = whole[-length:] if at_end else whole[:length], torch.ones(length, dtype=dtype)
        with eagerlayout.enable():
            joined = torch.cat([y + 1, x, y + 2]).contiguous()
            x.copy_(y * 5)
        assert joined[:length].eq(2).all() and joined[-length:].eq(3).all() and x.eq(5).all()
    assert whole[21:-21].equal((torch.arange(len(whole)) % 7)[21:-21].to(dtype))
    assert eagerlayout.stats().launches >= 8


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_precision_number_and_every_tie_converts_as_in_eager(dtype):
    every = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(dtype)
    ties = ((every[1:].double() + every[:-1].double()) / 2).float()
    near = torch.cat(
        [ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), torch.tensor([65520, 1e9, 3.4e38])]
    )
    with eagerlayout.enable():
        got = every.float(), near.to(dtype)
    assert eagerlayout.stats().launches == 2
    for mine, stock in zip(got, (every.float(), near.to(dtype)), strict=True):
        torch.testing.assert_close(mine, stock, equal_nan=True, **EXACT)
        assert torch.equal(mine.signbit() | mine.isnan(), stock.signbit() | stock.isnan())


@pytest.mark.parametrize("function", [torch.exp, torch.tanh, torch.erf], ids=lambda each: each.__name__)
def test_inline_functions_are_within_two_units_in_the_last_place(function):
    # Every 1021st float32, and densely where the polynomials change over.
    x = torch.arange(-(1 << 31), 1 << 31, 1021).int().view(torch.float32)
    x = torch.cat(
        [x, torch.linspace(-5, 5, 500_000), torch.tensor([-0.0, math.inf, -math.inf, 88.72, 88.73])]
    )
    with eagerlayout.enable():
        got = function(x)
    assert eagerlayout.stats().launches == 1
    truth = function(x.double())
    nearest = truth.float()
    finite = nearest.isfinite()
    torch.testing.assert_close(got[~finite], nearest[~finite], equal_nan=True, **EXACT)
    unit = nearest.abs().nextafter(torch.tensor(math.inf)).double() - nearest.abs().double()
    assert ((got - truth).abs() / unit)[finite].max() <= 2
    assert torch.equal(got[finite].signbit(), nearest[finite].signbit())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_copies_keep_every_bit_pattern(dtype):
    bits = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(256, 256)
    every, chosen = bits.view(dtype), bits % 3 == 0

    def program():
        copies = (
            every.t().contiguous(),
            F.pad(every, (1, 1)),
            every.where(chosen, every.t()),
            every.masked_fill(chosen, 1),
        )
        return [each.view(torch.int16) for each in copies]

    check(program, expect={"fused_ops": 4, "replays": 0}, tolerance=EXACT, repeats=1)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_float64_variance_survives_an_outlier_that_comes_first(dim):
    x = torch.full((40, 100_000), 0.1, dtype=torch.float64)
    x[:, 0] = 1000.3
    x[1] = torch.randn(100_000, dtype=torch.float64) * 1e150
    x[1, 0] = 1e152
    x = x.movedim(1, dim).contiguous()
    check(
        lambda: torch.var_mean(x, dim), expect=KERNELS_ONLY, tolerance={"rtol": 1e-11, "atol": 0}, repeats=1
    )


def test_a_running_mean_keeps_an_infinity_wherever_it_is():
    x = torch.randn(50, 3)
    x[0, 0], x[20, 1] = math.inf, -math.inf

    def program():
        mean, variance = torch.zeros(3), torch.ones(3)
        F.batch_norm(x, mean, variance, training=True)
        return mean, variance

    check(program, expect=KERNELS_ONLY, tolerance=CLOSE, repeats=1)


def test_a_float64_sum_keeps_its_rounding_errors():
    x = torch.rand(300_000, dtype=torch.float64) + 1e6
    with eagerlayout.enable():
        total = (x * 1).sum()
    assert eagerlayout.stats().launches == 1
    assert total.item() == pytest.approx(math.fsum(x.tolist()), rel=1e-15)


OTHER_MACHINES = {
    "some": "every_length and three and (padded or split or transposed) or beyond and (float64 or uint8)",
    "all": "not test_other_instruction_sets",
}


@pytest.mark.parametrize("capability", ["avx2", "default"])
@pytest.mark.parametrize("which", ["some", pytest.param("all", marks=pytest.mark.slow)])
def test_other_instruction_sets(capability, which):
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("this machine has only the default")
    rows = ["tests/ops/test_pointwise.py::test_row_in_cpp_matches_eager"] * (which == "all")
    arguments = ["-q", "-p", "no:cacheprovider", __file__, *rows, "-k", OTHER_MACHINES[which]]
    processes.run(
        sys.executable, "-m", "pytest", *arguments, cwd=processes.REPOSITORY, ATEN_CPU_CAPABILITY=capability
    )
