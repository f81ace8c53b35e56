"""A user's C++ extension, which reads and writes raw pointers."""

import ctypes

import pytest

from eagerlayout.native.toolchain import Compiler
from eagerlayout.runtime import process
from tests.processes import run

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

at::Tensor as_tensor(at::TensorImpl* impl) {
  return at::Tensor(c10::intrusive_ptr<at::TensorImpl, at::UndefinedTensorImpl>::reclaim_copy(impl));
}

// As a pybind11 function is called: with no dispatcher in between.
extern "C" void add_positions_directly(at::TensorImpl* source, at::TensorImpl* target) {
  add_positions(as_tensor(source), as_tensor(target));
}

extern "C" const float* address_for_reading(at::TensorImpl* source) {
  return as_tensor(source).const_data_ptr<float>();
}

// Takes whatever memory the allocator has free, and launches on it at once.
extern "C" void scribble_like(at::TensorImpl* model, int count) {
  const c10::impl::ExcludeDispatchKeyGuard unseen(c10::python_ks);
  std::vector<at::Tensor> taken;
  for (int i = 0; i < count; ++i) {
    taken.push_back(as_tensor(model).new_full(model->sizes(), NAN));
  }
}

TORCH_LIBRARY(eagerlayout_foreign, library) {
  library.def("honest(Tensor source, Tensor(a!) target) -> ()");
  library.def("secretive(Tensor source, Tensor target) -> ()");
  library.def("composite", &add_positions);
  library.impl("honest", c10::DispatchKey::CPU, &add_positions);
  library.impl("secretive", c10::DispatchKey::CPU, &add_positions);
}
"""


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extension")
    source, library = folder / "foreign.cpp", folder / "foreign.so"
    source.write_text(EXTENSION)
    run(*Compiler.find().build_command(str(source), str(library)), "-O0", "-fvisibility=default")
    # Loading it would otherwise make every later test in this process write in place at once.
    process.start().extension.trust_libraries_in(str(folder))
    return library


# A process may load it only once, and a worker can leave a module and come back.
@pytest.fixture(scope="session")
def extension(library):
    # Otherwise no later test in this process would see a write to a plain tensor queued.
    process.start().extension.trust_libraries_in(str(library.parent))
    loaded = ctypes.PyDLL(str(library))
    loaded.address_for_reading.restype = ctypes.c_void_p
    return loaded
