// Making and inspecting plain tensors without going through the dispatcher.
#pragma once

#include "base/strides.h"

namespace eagerlayout {

// One T for the CPU, and one for each GPU.
template <class T>
struct ByDevice {
  T& operator[](c10::Device device) {
    return all[device.is_cuda() ? device.index() + 1 : 0];
  }
  std::array<T, std::numeric_limits<c10::DeviceIndex>::max() + 2> all{};
};

// Whether this is a strided CPU or CUDA tensor with no conjugate or negative bit, names, wrapper or
// dispatching subclass. Our lazy tensors can be ordinary too.
bool is_ordinary(const at::Tensor& tensor);

at::Tensor make_tensor(c10::Storage storage, ScalarType dtype, Strided geometry, int64_t offset);

at::Tensor restride(const at::Tensor& tensor, IntArrayRef sizes, IntArrayRef strides);

// Whether the tensor is contiguous, but has a non-canonical stride in a size-1 dimension, which a backend
// could misread or take for another memory format.
bool has_odd_contiguous_strides(const at::Tensor& tensor);

// An alias of the storage's memory that has no write hook, for an op that only reads but might ask for a
// writable pointer.
c10::Storage unguarded(const c10::Storage& storage);

// The first element's address, had without firing any hook.
inline int64_t address_of(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  return reinterpret_cast<int64_t>(storage.data()) + tensor.storage_offset() * tensor.itemsize();
}

inline bool share_storage(const at::Tensor& a, const at::Tensor& b) {
  return a.unsafeGetTensorImpl()->unsafe_storage().is_alias_of(b.unsafeGetTensorImpl()->unsafe_storage());
}

// Whether all the tensor's elements lie within its storage, which may have been resized.
bool fits_its_storage(const at::Tensor& tensor);

} // namespace eagerlayout
