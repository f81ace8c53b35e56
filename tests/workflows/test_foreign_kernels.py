"""A user's own Triton kernel and C++ extension, which read and write raw pointers."""

import ctypes
from types import SimpleNamespace

import pytest
import torch

from tests.lazy import hidden, pending, plain, same_as_eager

each_state = pytest.mark.parametrize("make", [plain, pending, hidden])


def exercise(kernel, make, device):
    source, target, readers = make(device), make(device), []
    for _ in range(2):
        readers.append(target * 2)
        kernel(source, target)
        source.add_(1)
    return readers, target + 1, pending(device)


@each_state
@pytest.mark.parametrize("entry", ["direct", "honest", "secretive", "composite"])
def test_cpp_extension(forced, extension, make, entry):
    def direct(source, target):
        extension.add_positions_directly(ctypes.c_void_p(source._cdata), ctypes.c_void_p(target._cdata))

    kernel = direct if entry == "direct" else getattr(torch.ops.eagerlayout_foreign, entry)
    same_as_eager(lambda: exercise(kernel, make, "cpu"))


@each_state
def test_triton_kernel(device, make):
    triton = pytest.importorskip("triton")
    from tests.workflows.triton_kernel import add_positions

    kernel = triton.jit(add_positions)[(1,)]
    same_as_eager(
        lambda: exercise(lambda source, target: kernel(source, target, source.numel()), make, device)
    )


@pytest.mark.gpu
@each_state
def test_cuda_array_interface(forced, make):
    def kernel(source, target):
        views = [
            SimpleNamespace(__cuda_array_interface__=t.__cuda_array_interface__) for t in (source, target)
        ]
        torch.as_tensor(views[1], device="cuda").add_(torch.as_tensor(views[0], device="cuda"))

    same_as_eager(lambda: exercise(kernel, make, "cuda"))
