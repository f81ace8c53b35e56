// Making and inspecting plain tensors without going through the dispatcher.
#pragma once

#include "base/strides.h"

namespace eagerlayout {

// A strided CPU or CUDA tensor with no lazy bit, names, wrapper or subclass.
bool is_ordinary(const at::Tensor& tensor);

at::Tensor make_tensor(c10::Storage storage, ScalarType dtype, Strided geometry, int64_t offset);

at::Tensor restride(const at::Tensor& tensor, IntArrayRef sizes, IntArrayRef strides);

// Contiguous, but with a stride in a size-1 dimension that a backend could misread or take for another
// format.
bool has_odd_contiguous_strides(const at::Tensor& tensor);

// The same memory without its write barrier, for an op that only reads but might ask for a writable pointer.
c10::Storage unguarded(const c10::Storage& storage);

inline int64_t address_of(const at::Tensor& tensor) {
  return reinterpret_cast<int64_t>(tensor.const_data_ptr());
}

} // namespace eagerlayout
