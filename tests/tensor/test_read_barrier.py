"""Whatever reaches a lazy tensor's memory finds eager's bytes there."""

import gc
import threading
import weakref

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import eagerlayout
from tests.lazy import LAZY, SHAPE, hidden, pending, plain, same_as_eager
from tests.raw_memory import read_floats, write_floats
from tests.support import EXACT, assert_same, raised, state_of

pytestmark = pytest.mark.parametrize("make", LAZY)


def memory_of(tensor):
    return read_floats(tensor.data_ptr(), tensor.numel(), tensor.device)


def test_address_holds_the_values_in_eagers_order(device, make):
    same_as_eager(lambda: memory_of(make(device)))


def test_address_of_a_view_is_offset_into_its_base(device, make):
    def program():
        base = make(device)
        view = base[1, 2:]
        return memory_of(view), view.data_ptr() - base.data_ptr()

    same_as_eager(program)


def test_address_is_good_after_the_block(device, make):
    want = memory_of(make(device))
    torch.manual_seed(0)
    with eagerlayout.enable():
        tensor = make(device)
    assert_same(memory_of(tensor), want, **EXACT)


def test_another_thread_may_be_the_first_to_read(device, make):
    def program():
        tensor, seen = make(device), []
        threads = [threading.Thread(target=lambda: seen.append(tensor + 0)) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return seen

    same_as_eager(program)


def test_raw_access_makes_the_tensor_escape_for_good(device, make):
    def program():
        tensor = make(device)
        address, seen = tensor.data_ptr(), []
        for value in range(3):
            seen.append(tensor * 2)
            write_floats(address, [value] * 8, device)
            tensor.add_(1)
            seen.append(read_floats(address, 8, device))
        return seen, tensor.data_ptr() == address

    same_as_eager(program)


def test_metadata_costs_no_restore(device, make):
    with eagerlayout.enable():
        tensor = make(device)
        before = state_of(tensor)
        assert (tensor.shape, tensor.stride(), tensor.storage_offset()) == (SHAPE, (256, 16, 4, 1), 0)
        assert tensor.is_contiguous() and tensor.nbytes == 2048 and tensor._version == 0
        torch.empty_like(tensor), tensor.new_zeros(3), tensor.detach(), tensor.data, tensor[0].t
        assert state_of(tensor) == before


def test_detached_aliases_share_every_write(device, make):
    def program():
        tensor = make(device)
        aliases = tensor.detach(), tensor.data, torch.nn.Parameter(tensor, requires_grad=False)
        for alias in aliases:
            alias.add_(1)
        return tensor + 0, tensor, aliases, tensor._version

    same_as_eager(program)


def test_output_saved_for_backward_is_checked_for_writes(device, make):
    def program():
        leaf = make(device).requires_grad_()
        kept, changed = leaf.relu(), leaf.relu()
        changed.add_(1)
        return torch.autograd.grad(kept.sum(), leaf), raised(lambda: changed.sum().backward())

    same_as_eager(program)


@pytest.mark.parametrize("other", [plain, pending, hidden])
def test_assigning_to_its_data_replaces_its_values(device, make, other):
    def program():
        tensor, source = make(device), other(device)
        old_view, reader = tensor[0], tensor * 2
        tensor.data = source
        source.add_(1)
        return tensor + 0, tensor, source, old_view, reader

    same_as_eager(program)


def test_parameter_that_takes_it_as_data_shares_its_memory(device, make):
    def program():
        parameter, tensor = torch.nn.Parameter(plain(device)), make(device)
        parameter.data = tensor
        first = parameter.detach() + 0
        tensor.neg_()
        return first, parameter.detach(), tensor

    same_as_eager(program)


def test_set_gives_it_another_storage_and_leaves_its_views(device, make):
    def program():
        tensor, source, taker = make(device), make(device), torch.empty(0, device=device)
        view = tensor[1]
        tensor.set_(source)
        taker.set_(view)
        view.add_(1)
        return tensor * 2, tensor, source, view, taker

    same_as_eager(program)


def test_swap_tensors_swaps_values(device, make):
    def program():
        lazy, other = make(device), plain(device)
        torch.utils.swap_tensors(lazy, other)
        return lazy + 1, other + 1

    same_as_eager(program)


def grow(tensor):
    return tensor.resize_(4096)[:512].clone()


def shrink(tensor):
    return tensor.resize_(3, 5) + 0


def grow_as_out(tensor):
    return torch.ones(4096, out=tensor.resize_(0), device=tensor.device)


def use_as_out(tensor):
    return torch.add(tensor, tensor, out=tensor)


def change_format(tensor):
    return tensor.resize_(SHAPE, memory_format=torch.channels_last) + 0


def grow_storage(tensor):
    tensor.untyped_storage().resize_(1 << 14)
    return tensor + 0


def change_geometry(tensor):
    return tensor.transpose_(1, 3).unsqueeze_(0).as_strided_((5, 7), (9, 2), 3) + 0


RESIZES = [grow, shrink, grow_as_out, use_as_out, change_format, grow_storage, change_geometry]


@pytest.mark.parametrize("where", ["inside", "outside"])
@pytest.mark.parametrize("resize", RESIZES)
def test_resizing_keeps_the_bytes(device, make, resize, where):
    def program():
        tensor = make(device)
        view = tensor[1]
        result = resize(tensor) if where == "inside" else eagerlayout.disable(resize)(tensor)
        return result, view + 0

    same_as_eager(program)


CONTEXTS = {
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cuda" if torch.cuda.is_available() else "cpu", torch.bfloat16),
    "default device": lambda: torch.device("meta"),
    "fake mode": lambda: torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True),
    "forward ad": torch.autograd.forward_ad.dual_level,
}


@pytest.mark.parametrize("context", CONTEXTS)
def test_restore_ignores_the_callers_dispatch_state(device, make, context):
    def program():
        tensor = make(device)
        with CONTEXTS[context]():
            address = tensor.data_ptr()
        return read_floats(address, tensor.numel(), device), tensor.is_inference(), tensor._version

    same_as_eager(program)


def test_restore_inside_vmap_sees_no_batch_dimension(device, make):
    def program():
        tensor, addresses = make(device), []
        torch.vmap(lambda row: addresses.append(tensor.data_ptr()) or row)(plain(device))
        return read_floats(addresses[0], tensor.numel(), device)

    same_as_eager(program)


def test_view_outlives_its_base(device, make):
    same_as_eager(lambda: make(device).detach()[1, ::2].detach())


@pytest.mark.parametrize("restored", [False, True], ids=["lazy", "restored"])
def test_dropped_tensor_is_freed_with_no_collection(device, make, restored):
    gc.disable()
    try:
        with eagerlayout.enable():
            tensor = make(device)
            storage = StorageWeakRef(tensor.untyped_storage()) if restored else None
            # A weak reference in C++ keeps the TensorImpl allocated, so only `release_resources` frees it.
            in_python, in_cpp = weakref.ref(tensor), torch._C._WeakTensorRef(tensor)
            del tensor
            assert in_python() is None and in_cpp.expired()
            assert storage is None or storage.expired()
            eagerlayout.reset_stats()
    finally:
        gc.enable()
    assert (eagerlayout.stats().launches, eagerlayout.stats().hidden_convs) == (0, 0)
