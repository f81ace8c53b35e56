// Finds the pending values that the program's tensors hold, and computes them. Needs the Lock.
#pragma once

#include "tensor/lazy_tensor.h"

namespace eagerlayout {

// Whose values on the CPU a flush takes. It takes every thread's on a GPU.
enum class Whose { ThisThreads, AllThreads };

struct Pending {
  NodePtr node;
  const Policy* policy;
};

// Looks at the storages that were bound at op `since` or later. Whose::AllThreads needs an exclusive Lock.
std::vector<Pending> find_pending(
    c10::function_ref<bool(const LazyStorage&)> wanted,
    int64_t since = 0,
    Whose whose = Whose::ThisThreads);

// Computes the values newest first, so that one kernel stores a value and the live values that it came from.
// A value that fails, for want of memory say, stays pending for whatever reads it and is not tried here
// again. Returns the first error.
std::exception_ptr evaluate_each(c10::ArrayRef<Pending> values, std::optional<const char*> flush_reason);

} // namespace eagerlayout
