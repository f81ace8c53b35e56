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

// While a CUDA graph is being captured on any thread, everything runs as stock eager.
inline std::atomic<int> captures_under_way = 0;

// While set, each op goes to the host's `check`, which runs it through the front and through stock eager.
inline std::atomic<bool> verifying = false;
inline thread_local bool inside_check = false;

} // namespace eagerlayout
