"""Nothing overtakes a queued command that uses the same memory, however far the launch thread is behind."""

import copy
import ctypes

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import eagerlayout
from tests.lazy import expect_state, hidden, plain
from tests.raw_memory import native_address, read_floats, write_floats
from tests.support import CLOSE, EXACT, check, on_another_thread, raised

pytestmark = pytest.mark.usefixtures("slow_thread")

SQUARE = (8, 8)
COUNT = 64
unseen = torch._C._DisableTorchDispatch


def same_when_queued(program, tolerance=EXACT):
    """The first run waits for each new call. The later ones queue them."""
    return check(program, expect="queued", tolerance=tolerance, repeats=3)


def impl(tensor):
    return ctypes.c_void_p(tensor._cdata)


def by_a_library(x):
    return x @ x


def by_a_kernel(x):
    """A flat `roll` has the kernel queued."""
    return (x * 2 + 1).roll(1)


each_reader = pytest.mark.parametrize("compute", [by_a_library, by_a_kernel])


@each_reader
def test_extension_allocates_and_launches_at_once(device, extension, compute):
    def program():
        # The input and the intermediate are dead while their commands wait.
        result = compute(compute(plain(device, SQUARE)))
        like = plain(device, SQUARE)
        extension.scribble_like(impl(like), 16)
        return result

    same_when_queued(program)


def write_with_an_op(x):
    with unseen():
        x.zero_()


def write_with_foreach(x):
    with unseen():
        torch._foreach_mul_([x], 0)


def free_the_storage(x):
    x.untyped_storage().resize_(0)
    with unseen():
        x.new_full(SQUARE, float("nan"))


def grow(x):
    with unseen():
        torch.add(x.new_ones(4096), 1, out=x.resize_(0))
        [x.new_full(SQUARE, float("nan")) for _ in range(4)]


WRITERS = {
    "native address": lambda x: write_floats(native_address(x), [0.0] * COUNT, x.device),
    "data_ptr": lambda x: write_floats(x.data_ptr(), [0.0] * COUNT, x.device),
    "unseen op": write_with_an_op,
    "foreach": write_with_foreach,
    "another thread": lambda x: on_another_thread(x.zero_),
    "in place": lambda x: x.mul_(3),
    "our kernel": lambda x: x.mul_(x + 1),
    "part of it": lambda x: x[0].fill_(1),
    "random": lambda x: x.bernoulli_(),
    "resize": free_the_storage,
    "growth": grow,
}


@each_reader
@pytest.mark.parametrize("writer", WRITERS)
def test_input_is_overwritten(device, compute, writer):
    def program():
        x = plain(device, SQUARE)
        result = compute(x)
        WRITERS[writer](x)
        return result

    same_when_queued(program)


@each_reader
def test_input_is_overwritten_through_an_address_taken_earlier(device, compute):
    def program():
        x, other = plain(device, SQUARE), plain(device, SQUARE)
        address = x.data_ptr()
        results = compute(other), compute(x)
        write_floats(address, [0.0] * COUNT, device)
        return results

    same_when_queued(program)


@torch.library.custom_op("eagerlayout_overtaking::write_kept", mutates_args=())
def write_kept(address: int, device: str) -> None:
    write_floats(address, [0.0] * COUNT, device)


def after_a_backward_pass(address, x):
    (x.clone().requires_grad_() * 2).sum().backward()
    write_floats(address, [0.0] * COUNT, x.device)


def after_taking_another(take):
    return lambda address, x: (take(x), write_floats(address, [0.0] * COUNT, x.device))


@each_reader
@pytest.mark.parametrize(
    "write",
    [
        lambda address, x: write_kept(address, x.device.type),
        after_a_backward_pass,
        after_taking_another(native_address),
        after_taking_another(lambda x: x.data_ptr()),
    ],
)
def test_foreign_code_writes_through_an_address_that_it_kept_unseen(device, compute, write):
    def program():
        x, other = plain(device, SQUARE), library_result(device)
        address = native_address(x)
        result = compute(x)
        write(address, other)
        return result

    same_when_queued(program)


def through_data(x):
    with unseen():
        other = x.new_empty(0)
        other.data = x
        return other.clone()


def read_unseen(view):
    def read(x):
        with unseen():
            return view(x).clone()

    return read


READERS = {
    "another thread": lambda x: on_another_thread(x.clone),
    "unseen op": read_unseen(lambda x: x),
    "view": read_unseen(lambda x: x.view(-1)),
    "detach": read_unseen(lambda x: x.detach()),
    ".data": read_unseen(lambda x: x.data),
    "assigned to .data": through_data,
    "list": lambda x: x.tolist(),
    "deepcopy": copy.deepcopy,
    "linear": lambda x: F.linear(x, x).flatten().median(),
    "unlisted op": lambda x: x.flatten().kthvalue(3).values,
    "our kernel": lambda x: (x + 1).sum(0),
}


def written_in_place(device):
    x = plain(device, SQUARE)
    return x.add_(by_a_library(plain(device, SQUARE)))


def written_by_a_kernel(device):
    x = plain(device, SQUARE)
    return x.add_(by_a_library(plain(device, SQUARE)) * 2)


def written_after_materialising(device):
    x = plain(device, SQUARE) * 2
    torch.equal(x, x)
    return x.add_(by_a_library(plain(device, SQUARE)))


def written_in_part(device):
    x = by_a_library(plain(device, SQUARE))
    x[2:5].mul_(x.roll(1)[:3])
    x[:, 1] = 3
    return x


def library_result(device):
    return by_a_library(plain(device, SQUARE))


each_result = pytest.mark.parametrize(
    "make",
    [written_in_place, written_by_a_kernel, written_after_materialising, written_in_part, library_result],
)


@each_result
@pytest.mark.parametrize("reader", READERS)
def test_result_is_read(device, make, reader):
    same_when_queued(lambda: READERS[reader](make(device)))


@each_result
def test_extension_reads_through_a_const_pointer(device, extension, make):
    def program():
        x = make(device)
        return read_floats(extension.address_for_reading(impl(x)), COUNT, device)

    same_when_queued(program)


@pytest.mark.parametrize("make", [written_in_place, written_by_a_kernel])
def test_writes_in_place_are_queued(device, make):
    stats = same_when_queued(lambda: make(device).mul_(2).addmm_(*[plain(device, SQUARE)] * 2))
    assert (stats.queued, stats.waits) == (3, 1)


@pytest.mark.parametrize("share", [torch.clone, lambda x: x + 1, lambda x: x.T.contiguous().T, by_a_library])
def test_write_to_part_of_a_result_reaches_only_its_views(device, share):
    def program():
        x = library_result(device)
        earlier, view = share(x), x[1]
        x[:, 1] = 3
        x[1].neg_()
        return expect_state(x, "stored"), earlier, view

    assert same_when_queued(program).waits == 1


def test_moving_average_needs_no_snapshot(device):
    def program():
        average, weight = plain(device, SQUARE), plain(device, SQUARE)
        return average.sub_(0.5 * (average - weight))

    assert same_when_queued(program).waits == 1
    with eagerlayout.explain() as report, eagerlayout.enable():
        program()
    assert "snapshot" not in [entry.kind for entry in report.entries]


RANDOM = {
    "dropout": lambda x: torch.native_dropout(x, 0.3, True),
    "dropout of a transpose": lambda x: F.dropout(x.T.bfloat16(), 0.3),
    "dropout of a slice": lambda x: F.dropout(x[1:, 1:], 0.3),
    "dropout of an image": lambda x: F.dropout(hidden(x.device), 0.3),
    "bernoulli_": lambda x: x.new_empty(1000).bernoulli_(0.3),
    "normal_": lambda x: x.new_empty(700, 1000).normal_(),
    "uniform_": lambda x: x[1:].uniform_(),
    "multinomial": lambda x: x.softmax(1).multinomial(1),
    "multinomial with replacement": lambda x: x.softmax(1).multinomial(3, replacement=True),
    "exponential_": lambda x: x.exponential_(),
}


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("op", RANDOM)
def test_random_stream(device, op):
    def program():
        results = [RANDOM[op](library_result(device)), torch.rand(5, device=device)]
        state = torch.cuda.get_rng_state()
        results.append(RANDOM[op](library_result(device)))
        torch.cuda.set_rng_state(state)
        results.append(RANDOM[op](library_result(device)))
        torch.manual_seed(7)
        return results, RANDOM[op](library_result(device)), torch.cuda.get_rng_state()

    assert same_when_queued(program).waits == 1


@pytest.mark.parametrize("alias", [lambda x: x.view(-1), lambda x: x.data, lambda x: x.untyped_storage()])
@pytest.mark.parametrize("compute", [by_a_library, lambda x: by_a_library(x) * 2])
def test_older_alias_of_a_tensor_that_is_written_in_place(device, alias, compute):
    def program():
        x = plain(device, SQUARE)
        older = alias(x)
        x.add_(compute(plain(device, SQUARE)))
        with unseen():
            return x.new_empty(0).set_(older).clone()

    same_when_queued(program)


def test_batch_norm_updates_its_statistics_without_waiting(device, extension):
    def program():
        with unseen():
            layers = [torch.nn.BatchNorm2d(8, device=device) for _ in range(3)]
        x = plain(device, (2, 8, 4, 4))
        for layer in layers:
            x = layer(x)
        return read_floats(extension.address_for_reading(impl(layers[2].running_var)), 8, device)

    assert same_when_queued(program, CLOSE).waits <= 2


@each_result
def test_triton_kernel(device, make):
    triton = pytest.importorskip("triton")
    from tests.workflows.triton_kernel import add_positions

    kernel = triton.jit(add_positions)[(1,)]

    def program():
        source, target = make(device), plain(device, SQUARE)
        earlier = by_a_library(target)
        kernel(source, target, COUNT)
        return earlier, target

    same_when_queued(program)


@each_result
def test_cupy_or_numpy(device, make):
    library = pytest.importorskip("cupy" if device == "cuda" else "numpy")

    def program():
        source, target = make(device), plain(device, SQUARE)
        earlier = by_a_library(target)
        library.from_dlpack(target)[:] = library.asarray(source)
        return earlier, target

    same_when_queued(program)


@pytest.fixture
def group_of_one(device, monkeypatch):
    backend = "nccl" if device == "cuda" else "gloo"
    monkeypatch.setenv(f"{backend.upper()}_SOCKET_IFNAME", "lo")
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_collectives(device, group_of_one):
    def gather(source):
        gathered = plain(device, SQUARE)
        earlier = by_a_library(gathered)
        dist.all_gather([gathered], source)
        return earlier, gathered

    same_when_queued(lambda: [gather(make(device)) for make in (written_in_place, library_result)])


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_with_dropout(device, use_reentrant):
    def block(x):
        heads = F.dropout(x @ x, 0.5)[None, None]
        return F.dropout(F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5)[0, 0] @ x, 0.5)

    def program():
        x = (plain(device, SQUARE) / 8).requires_grad_()
        y = checkpoint(block, block(x) / 8, use_reentrant=use_reentrant)
        y.sum().backward()
        return y, x.grad, torch.rand(4, device=device)

    same_when_queued(program, CLOSE)


def test_flag_changes_in_mid_step(device, monkeypatch):
    owner, name = (
        (torch.backends.cuda.matmul, "allow_tf32") if device == "cuda" else (torch.backends.mkldnn, "enabled")
    )
    monkeypatch.setattr(owner, name, False)

    def program():
        x = torch.randn(256, 256, device=device)
        before = x @ x
        setattr(owner, name, True)
        during = x @ x
        setattr(owner, name, False)
        return before, during, x @ x

    assert same_when_queued(program).waits == 3


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_flag_that_makes_a_known_call_raise(device):
    def program():
        x = plain(device)
        differentiate = lambda: torch.ops.aten._adaptive_avg_pool2d_backward(x[..., :3, :3], x)  # noqa: E731
        result = differentiate()
        torch.use_deterministic_algorithms(True)
        try:
            return result, raised(differentiate)
        finally:
            torch.use_deterministic_algorithms(False)

    same_when_queued(program, CLOSE)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@each_result
def test_side_stream(device, make):
    side = torch.cuda.Stream()

    def program():
        x = make(device)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side), unseen():
            result = x + 1
        torch.cuda.current_stream().wait_stream(side)
        return result, x

    same_when_queued(program)
