// Finds the pending values that the program's tensors hold, and computes them. Needs the Lock.
#pragma once

#include "tensor/lazy_tensor.h"

namespace eagerlayout {

// Which threads' pending CPU values a flush evaluates. GPU values are evaluated whichever thread made them.
enum class Whose { ThisThreads, AllThreads };

struct Pending {
  NodePtr node;
  const Policy* policy;
  // The visible strides, unless the value comes from a hidden layout.
  std::optional<Dims> strides;
};

// The pending values that `wanted` accepts, newest first, among the storages bound when the op clock was
// `since` or later. Whose::AllThreads needs an exclusive Lock.
std::vector<Pending> find_pending(
    c10::function_ref<bool(const LazyStorage&)> wanted,
    int64_t since = 0,
    Whose whose = Whose::ThisThreads);

// Evaluates the values in order. With the newest first, one kernel stores a value and the live values that it
// came from. A value that fails, say by running out of memory, stays pending for whatever reads it and is not
// tried here again. Returns the first error.
std::exception_ptr evaluate_each(c10::ArrayRef<Pending> values, std::optional<const char*> flush_reason);

} // namespace eagerlayout
