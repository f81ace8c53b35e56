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

// The object in `slot`, which is never destroyed. Threads that race may each call `make`, and one wins.
template <class T, class Make>
T& get_or_make(std::atomic<T*>& slot, Make make) {
  T* object = slot.load(std::memory_order_acquire);
  if (C10_UNLIKELY(!object)) {
    std::unique_ptr<T> fresh(make());
    if (slot.compare_exchange_strong(object, fresh.get())) {
      object = fresh.release();
    }
  }
  return *object;
}

// Gives an object the type of `model`, a subclass with no fields of its own, at the same address. In the
// Itanium C++ ABI the two differ only in their first word, the pointer to the virtual table.
template <class Base, class Derived>
void change_type(Base& object, const Derived& model) {
  static_assert(std::is_base_of_v<Base, Derived> && sizeof(Derived) == sizeof(Base));
  std::memcpy(static_cast<void*>(&object), static_cast<const void*>(&model), sizeof(void*));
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
