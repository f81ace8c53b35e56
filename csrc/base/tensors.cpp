#include "base/tensors.h"

namespace eagerlayout {
namespace {

using c10::DispatchKey;

using c10::DispatchKeySet;

} // namespace

bool is_ordinary(const at::Tensor& tensor) {
  // Uses raw bit masks, because subtracting key sets does not treat functionality and backend bits alike.
  static const uint64_t incidental =
      (c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset).raw_repr() &
      ~c10::full_backend_mask;
  const uint64_t keys = tensor.key_set().raw_repr() & ~incidental;
  return keys == DispatchKeySet(DispatchKey::CUDA).raw_repr() ||
      keys == DispatchKeySet(DispatchKey::CPU).raw_repr();
}

at::Tensor make_tensor(c10::Storage storage, ScalarType dtype, Strided geometry, int64_t offset) {
  const c10::DispatchKeySet keys(
      storage.device_type() == c10::kCUDA ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  auto impl =
      c10::make_intrusive<c10::TensorImpl>(std::move(storage), keys, c10::scalarTypeToTypeMeta(dtype));
  impl->set_sizes_and_strides(geometry.sizes, geometry.strides, offset);
  return at::Tensor(std::move(impl));
}

at::Tensor restride(const at::Tensor& tensor, IntArrayRef sizes, IntArrayRef strides) {
  return make_tensor(tensor.storage(), tensor.scalar_type(), {sizes, strides}, tensor.storage_offset());
}

bool has_odd_contiguous_strides(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.strides().equals(row_major_strides(tensor.sizes()));
}

bool fits_its_storage(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  int64_t last = tensor.storage_offset();
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    last += (tensor.sizes()[dim] - 1) * tensor.strides()[dim];
  }
  return storage && static_cast<size_t>(last + 1) * tensor.itemsize() <= storage.nbytes();
}

c10::Storage unguarded(const c10::Storage& storage) {
  const auto drop = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
  c10::DataPtr memory(const_cast<void*>(storage.data()), new c10::Storage(storage), drop, storage.device());
  return c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(memory), nullptr, false);
}

} // namespace eagerlayout
