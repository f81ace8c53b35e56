// The front: a boxed kernel at the Python dispatch key that stands in for the mode's __torch_dispatch__.
#pragma once

#include "runtime.h"

namespace eagerlayout {

// Registers the front for every op that exists and does not have it yet.
void front_all_ops();

// Runs an op, and all that it calls, as stock eager. Our mode must be the only one.
void run_without_mode(
    const c10::OperatorHandle& op,
    c10::DispatchKeySet keys,
    torch::jit::Stack& stack,
    const char* reason);

// Makes each op ask Python for its rule again.
void forget_rules();

// Set when the program may have registered or removed a kernel. The next op has the host look.
inline std::atomic<bool> kernels_may_have_changed = true;

// While set, each op goes to the host's `check`, which runs it through the front and through stock eager.
inline std::atomic<bool> verifying = false;
inline thread_local bool inside_check = false;

} // namespace eagerlayout
