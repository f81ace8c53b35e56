"""A user's own Triton kernel and C++ extension, which read and write raw pointers."""

import ctypes
from types import SimpleNamespace

import pytest
import torch

from eagerlayout.native.toolchain import Compiler
from tests.lazy import hidden, pending, plain, same_as_eager
from tests.processes import run

each_state = pytest.mark.parametrize("make", [plain, pending, hidden])

EXTENSION = """
#include <ATen/core/Tensor.h>
#include <torch/library.h>

void add_positions(const at::Tensor& source, const at::Tensor& target) {
  const float* from = source.const_data_ptr<float>();
  float* to = target.data_ptr<float>();
  for (int64_t i = 0; i < target.numel(); ++i) {
    to[i] += from[i] * i;
  }
}

// As a pybind11 function is called: with no dispatcher in between.
extern "C" void add_positions_directly(at::TensorImpl* source, at::TensorImpl* target) {
  using Impl = c10::intrusive_ptr<at::TensorImpl, at::UndefinedTensorImpl>;
  add_positions(at::Tensor(Impl::reclaim_copy(source)), at::Tensor(Impl::reclaim_copy(target)));
}

TORCH_LIBRARY(eagerlayout_foreign, library) {
  library.def("honest(Tensor source, Tensor(a!) target) -> ()");
  library.def("secretive(Tensor source, Tensor target) -> ()");
  library.def("composite", &add_positions);
  library.impl("honest", c10::DispatchKey::CPU, &add_positions);
  library.impl("secretive", c10::DispatchKey::CPU, &add_positions);
}
"""


# A process may load it only once, and a worker can leave this module and come back.
@pytest.fixture(scope="session")
def extension(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extension")
    source, library = folder / "foreign.cpp", folder / "foreign.so"
    source.write_text(EXTENSION)
    run(*Compiler.find().build_command(str(source), str(library)), "-O0", "-fvisibility=default")
    return ctypes.PyDLL(str(library))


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
