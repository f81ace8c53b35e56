// What every part of the extension shares: the counters, the limits and the way back to Python.
#pragma once

#include "lock.h"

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

// The owners of a tensor or a storage, not counting a Python object that lives on only for its sake.
template <class Impl>
int64_t owners_of(Impl& impl) {
  return c10::raw::intrusive_ptr::use_count(&impl) - impl.pyobj_slot()->has_unique_reference();
}

// The one that torch's factories use. c10::GetAllocator() does not follow a program that plugs in its own.
inline c10::Allocator* allocator_of(c10::DeviceType type) {
  return type == c10::kCUDA ? at::detail::getCUDAHooks().getCUDADeviceAllocator() : c10::GetAllocator(type);
}

template <class Range, class Item>
bool contains(const Range& range, const Item& item) {
  return std::find(range.begin(), range.end(), item) != range.end();
}

struct Counters {
  std::atomic<int64_t> hidden_convs, restores, fused_ops, launches, replays, plans_built, folds, python_calls;
};
inline Counters counters;

// Set once from eagerlayout/limits.py, which explains each.
struct Limits {
  int64_t chain_depth, kernel_values, kernel_operands, fused_slices, pinned_bytes, young_ops, sweep_ops;
  int64_t decisions_per_op, plans, exact_shapes, constant_bytes, spare_bytes;
  int64_t split_rows_below, split_row_length, split_columns_below, split_column_length, tile_extent;
  int64_t held_row_length, summed_row_elements, waiting_ops, padded_matmul_extent;
};
inline Limits limits;

// Runs our own ATen calls with no autograd, autocast, functorch or dispatch mode, whatever the caller had.
class CleanDispatch {
 public:
  CleanDispatch();

 private:
  c10::impl::ForceDispatchKeyGuard keys_;
};

// Holds the GIL for a call into the package. The garbage collector is off meanwhile, so that the program's
// finalizers do not run in the middle of ours, and so is torch.compile's hook, which would trace our frames.
class PythonCall {
 public:
  PythonCall();
  ~PythonCall();

 private:
  CleanDispatch dispatch_;
  py::gil_scoped_acquire gil_;
  py::object frame_hook_;
};

// The package's side of the runtime: an eagerlayout.native.interface.Host.
struct Host {
  py::object object, set_eval_frame;
};
inline py::object& host() {
  return immortal<Host>().object;
}

// Why the runtime is at work on this thread: the op in the front, or null for a barrier or a flush.
inline thread_local const c10::OperatorHandle* current_op = nullptr;

// One decision, for explain() and the log. Callers test `reporting` first, so nothing is formatted while off.
inline std::atomic<bool> reporting;
void report(const char* kind, const std::string& detail, int64_t bytes);

} // namespace eagerlayout
