"""A pending value never reads memory whose address Python has taken, however and whenever it did."""

import contextlib

import numpy as np
import pytest
import torch
from torch.utils.dlpack import to_dlpack

import eagerlayout
from tests.lazy import expect_state, pending, plain, same_as_eager
from tests.networks import conv_and_norm, images
from tests.processes import run_python
from tests.raw_memory import native_address, write_floats
from tests.support import CLOSE, HALF, check

GETTERS = {
    "data_ptr": lambda x: x.data_ptr(),
    "of a view": lambda x: x[0].data_ptr(),
    "through a helper": lambda x: torch.utils._pytree.tree_map(torch.Tensor.data_ptr, [x]),
    "storage": lambda x: x.untyped_storage().data_ptr(),
    "typed storage": lambda x: x._typed_storage()._data_ptr(),
    "storage slice": lambda x: x.untyped_storage()[:64],
    "__dlpack__": lambda x: x.__dlpack__(),
    "to_dlpack": lambda x: to_dlpack(x),
    "array interface": lambda x: x.__cuda_array_interface__,
    "const_data_ptr": lambda x: x.const_data_ptr(),
}


def skip_if_missing(getter, device):
    if (getter == "array interface" and device == "cpu") or (
        getter == "const_data_ptr" and not hasattr(torch.Tensor, getter)
    ):
        pytest.skip("there is no such getter here")


def refill(buffer, device):
    address, frames = native_address(buffer), []
    for frame in range(3):
        write_floats(address, [float(frame)] * buffer.numel(), device)
        frames.append(buffer * 2)
    return frames, pending(device)


@pytest.mark.parametrize("where", ["inside", "outside"])
@pytest.mark.parametrize("getter", GETTERS)
def test_buffer_that_the_runtime_has_never_read_is_refilled(device, getter, where):
    skip_if_missing(getter, device)

    def program():
        buffer = plain(device)
        with contextlib.nullcontext() if where == "inside" else eagerlayout.disable():
            GETTERS[getter](buffer)
        return refill(buffer, device)

    same_as_eager(program)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_addresses_taken_before_the_first_block_count(device):
    run_python(
        f"""
        from torch.utils.dlpack import to_dlpack as imported_earlier
        import torch, eagerlayout
        from tests.runtime.test_addresses import GETTERS, refill
        from tests.lazy import plain

        getters = [imported_earlier, *GETTERS.values()]
        buffers = [plain({device!r}) for _ in getters]
        taken = []
        for getter, buffer in zip(getters, buffers):
            try:
                getter(buffer)
                taken.append(buffer)
            except AttributeError:
                pass
        assert len(taken) >= len(getters) - 2 and eagerlayout.runtime.process.current() is None
        with eagerlayout.enable():
            results = [refill(buffer, {device!r})[0] for buffer in taken]
        for frames in results:
            assert [frame.unique().item() for frame in frames] == [0, 2, 4]
        """,
        EAGERLAYOUT_FORCE=1,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "numba.cuda"])
def test_array_of_another_library_is_refilled(library):
    module = pytest.importorskip(library)
    buffer = torch.zeros(512, 512, device="cuda")
    view = module.asarray(buffer) if library == "cupy" else module.as_cuda_array(buffer)

    def program():
        frames = []
        for frame in range(3):
            values = np.full((512, 512), frame, np.float32)
            view.set(values) if library == "cupy" else view.copy_to_device(values)
            frames.append(buffer * 2)
        return frames, pending("cuda")

    same_as_eager(program)


@pytest.mark.gpu
def test_memory_shared_with_another_process_is_never_read_late():
    buffer = plain("cuda")
    with eagerlayout.enable():
        expect_state(buffer * 2, "pending")
        try:
            buffer.untyped_storage()._share_cuda_()
        except RuntimeError:
            pytest.skip("this machine has no CUDA IPC")
        expect_state(buffer * 2, "stored")


@pytest.mark.gpu
def test_graph_that_the_program_launches_by_its_handle():
    run_python("""
        import ctypes, torch, eagerlayout

        x, graph = torch.zeros(512, 512, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            x.add_(1)
        handle, driver = ctypes.c_void_p(graph.raw_cuda_graph_exec()), ctypes.CDLL("libcuda.so.1")
        with eagerlayout.enable():
            frames = [(driver.cuGraphLaunch(handle, None), x * 2)[1] for _ in range(3)]
        assert [frame.unique().item() for frame in frames] == [2, 4, 6]
        assert eagerlayout.stats().launches + eagerlayout.stats().replays > 0
    """)


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
@torch.no_grad()
def test_model_whose_addresses_were_taken_still_folds_and_is_read_when_called(device, autocast):
    net, x = conv_and_norm(device), images(device)
    addresses = {tensor.data_ptr(): tensor.numel() for tensor in (*net.parameters(), net[1].running_mean)}

    @torch.autocast(device, torch.bfloat16, enabled=autocast, cache_enabled=False)
    def program():
        results = []
        for value in (0.03, 0.01, -0.02):
            for address, count in addresses.items():
                write_floats(address, (value * (1 + torch.arange(count) % 3 / 7)).tolist(), device)
            results.append(net(x))
        return results

    check(program, expect={"folds": 3}, tolerance=HALF if autocast else CLOSE)


def test_loaders_that_only_compare_addresses_leave_reads_deferred(device):
    safetensors = pytest.importorskip("safetensors.torch")
    weight = plain(device)
    safetensors._find_shared_tensors({"weight": weight})
    with eagerlayout.enable():
        expect_state(weight * 2, "pending")


def test_import_leaves_torch_alone_if_switched_off():
    script = "import torch, eagerlayout; print('data_ptr' in vars(torch.Tensor))"
    assert [run_python(script, **off).stdout.strip() for off in ({"EAGERLAYOUT": 0}, {})] == ["False", "True"]
