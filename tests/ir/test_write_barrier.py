"""A pending value keeps the input that it was given, whatever happens to that input next."""

import io
import mmap
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef

import eagerlayout
from tests.lazy import expect_state, hidden, pending, plain, same_as_eager
from tests.networks import CHANNELS, conv, images
from tests.raw_memory import native_address, write_floats
from tests.support import CLOSE, check, state_of


def reader_of(source):
    return expect_state(source * 2 + 1, "pending")


def on_another_thread(x):
    thread = threading.Thread(target=x.neg_)
    thread.start()
    thread.join()


def unseen(x):
    with torch._C._DisableTorchDispatch():
        x.neg_()


def fused_optimizer(x):
    x.grad = torch.ones_like(x)
    torch.optim.SGD([x], lr=1, fused=True).step()


def free_storage(x):
    storage = x.untyped_storage()
    size = storage.nbytes()
    storage.resize_(0)
    # Overwrites the freed memory, which the allocator hands out again.
    plain(x.device)
    storage.resize_(size)
    x.fill_(7)


def free_storage_by_op(x):
    torch.ops.inductor.resize_storage_bytes_(x, 0)
    torch.ops.inductor.resize_storage_bytes_(x, x.nbytes)
    x.fill_(7)


def assign_data(x):
    x.data = plain(x.device)


def lazy_clone(x):
    twin = torch._lazy_clone(x)
    x.neg_()
    x.add_(twin, alpha=3)


WRITES = {
    "in place": lambda x: x.neg_(),
    "through .data": lambda x: x.data.neg_(),
    "through a view": lambda x: x[1, 3].zero_(),
    "through another dtype": lambda x: x.view(torch.int32).zero_(),
    "out=": lambda x: torch.cumsum(plain(x.device), 0, out=x),
    "foreach": lambda x: torch._foreach_neg_([x]),
    "index_put_": lambda x: x.index_put_((x > 0,), x.new_zeros(())),
    "random": lambda x: x.random_(9),
    "storage": lambda x: x.untyped_storage().fill_(0),
    "address": lambda x: write_floats(x.data_ptr(), [9.0] * 8, x.device),
    "storage address": lambda x: write_floats(x.untyped_storage().data_ptr(), [9.0] * 8, x.device),
    "dlpack": lambda x: torch.from_dlpack(x).neg_(),
    "set_": lambda x: x.set_(plain(x.device)),
    "transpose_": lambda x: x.transpose_(2, 3),
    "resize_": lambda x: x.resize_(4096).zero_(),
    "share_memory_": lambda x: x.share_memory_().neg_(),
    **{
        write.__name__: write
        for write in (
            on_another_thread,
            unseen,
            fused_optimizer,
            free_storage,
            free_storage_by_op,
            assign_data,
            lazy_clone,
        )
    },
}


@pytest.mark.parametrize("make", [plain, pending, hidden])
@pytest.mark.parametrize("write", WRITES)
def test_reader_keeps_the_old_values_and_later_ones_see_the_new(device, write, make):
    def program():
        x = make(device)
        before = reader_of(x)
        WRITES[write](x)
        between = x * 2 + 1
        x.add_(1)
        return before, between, x

    same_as_eager(program)


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, mean, variance: F.batch_norm(x, mean, variance, training=True),
        lambda x, mean, variance: torch.native_batch_norm(x, None, None, mean, variance, True, 0.1, 1e-5),
        lambda x, mean, variance: torch.batch_norm_update_stats(x, mean, variance, 0.1),
        lambda x, mean, variance: F.instance_norm(x, mean, variance),
    ],
    ids=["batch_norm", "native_batch_norm", "update_stats", "instance_norm"],
)
@pytest.mark.parametrize("lazy", [False, True], ids=["plain", "pending"])
def test_running_statistics_are_written_though_the_schema_hides_it(device, norm, lazy):
    def program():
        mean, variance = (plain(device, (CHANNELS,)) for _ in range(2))
        if lazy:
            mean, variance = mean * 2, variance * 2
        readers = reader_of(mean), reader_of(variance)
        norm(hidden(device), mean, variance)
        return readers, mean, variance

    check(program, expect="hidden_convs", tolerance=CLOSE)


@pytest.mark.parametrize("owner", [lambda x: x, torch.Tensor.untyped_storage], ids=["tensor", "storage"])
def test_address_taken_between_readers_makes_the_storage_escape(device, owner):
    def program():
        x = plain(device)
        reader_of(x).tolist()
        address = owner(x).data_ptr()
        reader = x * 2 + 1
        write_floats(address, [9.0] * 8, device)
        return reader, x

    same_as_eager(program)


def test_barrier_moves_no_memory_and_leaves_no_mark(device):
    x = plain(device)
    address = native_address(x)
    with eagerlayout.enable():
        y = reader_of(x)
        assert x.is_shared() == (device == "cuda") and x.untyped_storage().resizable()
        x.neg_()
    assert x.data_ptr() == address and not torch._C._is_cow_tensor(x)
    assert torch.equal(y, 1 - 2 * x)


def test_storage_that_is_already_copy_on_write_stays_so(device):
    def program():
        original = plain(device)
        twin = torch._lazy_clone(original)
        readers = original * 2, twin * 3, pending(device)
        original.neg_()
        twin.add_(1)
        return readers, original, twin

    same_as_eager(program)


def test_copies_of_a_borrowed_storage_get_memory_of_their_own(device):
    def program():
        x = plain(device)
        reader = reader_of(x)
        copies = [x.new_empty(0).set_(x.untyped_storage().clone()), x.new(512).copy_(x.flatten())]
        fresh = x.untyped_storage().new().resize_(x.nbytes).fill_(0)
        for copy in copies:
            copy.neg_()
        return reader, copies, x, fresh.tolist()

    same_as_eager(program)


@pytest.mark.parametrize("where", ["inside", "unseen"])
def test_parallel_kernels_may_read_and_write_a_borrowed_tensor(forced, where):
    def use(x, index):
        gathered = torch.embedding(x, index), x.cumsum(0), torch.cat([x, x]), F.max_pool1d(x, 2)
        x.index_add_(0, index, gathered[0])
        return gathered

    def program():
        x, index = plain("cpu", (512, 512)), torch.arange(512)
        reader = reader_of(x)
        if where == "inside":
            return reader, use(x, index), x
        with torch._C._DisableTorchDispatch():
            return reader, use(x, index), x

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        same_as_eager(program)
    finally:
        torch.set_num_threads(threads)


def from_numpy():
    array = np.ones(64, np.float32)
    return torch.from_numpy(array), array


def to_numpy():
    tensor = torch.ones(64)
    return tensor, tensor.numpy()


def result_to_numpy():
    tensor = torch.ones(64) * 2
    return tensor, tensor.numpy()


def from_dlpack():
    array = np.ones(64, np.float32)
    return torch.from_dlpack(array), array


def to_dlpack():
    tensor = torch.ones(64)
    return tensor, np.from_dlpack(tensor)


def from_mmap():
    array = np.frombuffer(mmap.mmap(-1, 256), np.float32)
    return torch.frombuffer(array, dtype=torch.float32), array


def in_shared_memory():
    tensor = torch.ones(64).share_memory_()
    descriptor, size = tensor.untyped_storage()._share_fd_cpu_()
    return tensor, np.frombuffer(mmap.mmap(descriptor, size), np.float32)


@pytest.mark.parametrize("where", ["inside", "outside"])
@pytest.mark.parametrize(
    "export", [from_numpy, to_numpy, result_to_numpy, from_dlpack, to_dlpack, from_mmap, in_shared_memory]
)
def test_exported_memory_may_change_at_any_time(forced, export, where):
    def program():
        tensor, array = export() if where == "inside" else eagerlayout.disable(export)()
        readers = []
        for value in range(3):
            readers.append(tensor * 2 + pending("cpu").flatten()[:64])
            array[:] = value
        tensor.add_(1)
        return readers, array.tolist()

    same_as_eager(program)


def test_loaded_tensor_still_takes_part_in_fusion(device):
    file = io.BytesIO()
    torch.save(plain(device), file)
    file.seek(0)
    x = torch.load(file)
    check(lambda: (x * 2 + 1).abs(), expect={"fused_ops": lambda count: count >= 2})


def test_reader_adds_no_reference_to_the_tensor(device):
    x = plain(device)
    with eagerlayout.enable():
        reader = reader_of(x)
        assert x._use_count() == 1 and state_of(reader) == "pending"


def test_autograd_still_steals_a_gradient(device):
    addresses = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            fresh = plain(device)
            addresses.append(native_address(fresh))
            ctx.reader = fresh * 2
            return fresh

    leaf = plain(device).requires_grad_()
    with eagerlayout.enable():
        Probe.apply(leaf).sum().backward()
    assert [leaf.grad.data_ptr()] == addresses
    assert eagerlayout.stats().launches > 0


@pytest.mark.parametrize("end", ["computed", "dropped"])
def test_input_is_freed_with_its_last_reader(device, end):
    x = plain(device)
    storage = StorageWeakRef(x.untyped_storage())
    with eagerlayout.enable():
        reader = reader_of(x)
        del x
        assert not storage.expired()
        if end == "computed":
            reader.tolist()
        else:
            del reader
        assert storage.expired()


def test_pending_gradient_does_not_retain_an_activation(device):
    layer, x = conv(device), images(device)
    gain = torch.ones(CHANNELS, 1, 1, device=device, requires_grad=True)
    activation = StorageWeakRef(x.untyped_storage())
    with eagerlayout.enable():
        layer(x * gain).sum().backward()
        del x
        assert activation.expired()
    assert eagerlayout.stats().hidden_convs == 2
