// Aliases and small helpers that every folder uses.
#pragma once

#include "base/torch_headers.h"

namespace eagerlayout {

namespace py = pybind11;
using c10::IntArrayRef;
using c10::ScalarType;
using Dims = c10::SmallVector<int64_t, 6>;

// Process-wide state lives in objects that are never destroyed: tensors outlive static destructors.
template <class T>
T& immortal() {
  static T* const instance = new T();
  return *instance;
}

// The reference count of a TensorImpl or StorageImpl, not counting a Python wrapper that only the impl itself
// keeps alive.
template <class Impl>
int64_t owners_of(Impl& impl) {
  return c10::raw::intrusive_ptr::use_count(&impl) - impl.pyobj_slot()->has_unique_reference();
}

// The allocator that torch's factory functions use. c10::GetAllocator() misses a CUDA allocator that the
// program plugs in.
inline c10::Allocator* allocator_of(c10::DeviceType type) {
  return type == c10::kCUDA ? at::detail::getCUDAHooks().getCUDADeviceAllocator() : c10::GetAllocator(type);
}

template <class Range, class Item>
bool contains(const Range& range, const Item& item) {
  return std::find(range.begin(), range.end(), item) != range.end();
}

constexpr bool has_bit(uint64_t mask, size_t index) {
  return index < 64 && (mask >> index & 1);
}

constexpr int64_t divide_up(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

} // namespace eagerlayout
