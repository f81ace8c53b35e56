// A policy is one combination of the user's settings, and the dispatch mode that applies it. This file finds
// the policy in effect on the calling thread.
#pragma once

#include "base/target.h"

namespace eagerlayout {

// Never destroyed. Each policy has one dispatch mode object, by which the interceptor recognises it.
struct Policy {
  Backend backend(c10::Device device) const {
    return device.is_cuda() ? cuda_backend : cpu_backend;
  }
  const Tiling& tiling(c10::Device device) const {
    return backend(device) == Backend::Cpp ? cpu_tiling : gpu_tiling;
  }
  // Whether pending graphs on the device are planned as fused kernels. If not, ATen computes them node by
  // node.
  bool compiles(c10::Device device) const {
    return backend(device) != Backend::None;
  }
  // Whether those kernels are planned as Triton's, which tests also do on the CPU.
  bool plans_for_gpu(c10::Device device) const {
    return compiles(device) && backend(device) != Backend::Cpp;
  }
  // Whether ops on plain tensors of this size are deferred. If not, only ops on lazy tensors are.
  bool defers(c10::Device device, int64_t elements = 0) const {
    return force || (compiles(device) && elements >= tiling(device).deferred_elements);
  }

  // The mode object, in the form that the dispatch mode stack holds.
  std::shared_ptr<c10::impl::PyObject_TorchDispatchMode> mode;
  // An eagerlayout.runtime.rules.Rules, which the runtime asks when a decision is not cached yet.
  py::object rules;
  // `force` is the setting that ignores profitability thresholds and compiles synchronously.
  bool force;
  Backend cpu_backend, cuda_backend;
  // Whether GPU work may be queued for a launch thread.
  bool has_launch_thread;
  // The policy for the same settings with `exact` on. Null if that changes nothing.
  const Policy* exact;
  // The ops in the `skip` setting. It and `choose` are set before the mode is first pushed.
  mutable std::unordered_set<c10::OperatorName> skipped = {};
  // Set only for the switch mode: see chosen_policy(). Returns the mode of the running code, or None.
  mutable py::object choose = {};
  // The next in the list of registered policies.
  const Policy* next = nullptr;
};

void register_policy(Policy* policy);

// The policy of a dispatch mode, or null if the mode is not ours.
const Policy* policy_of(const PyObject* mode);

// The policy of the dispatch mode at this position of this thread's stack, or null if the mode is not ours. A
// switch mode resolves to its chosen_policy().
const Policy* policy_at(int64_t position);

// The policy of our topmost mode on this thread's stack, or null. Does not resolve a switch mode, and so
// never calls Python.
const Policy* active_policy();

// Our policy, if its mode is alone on the stack.
const Policy* only_our_mode();

// The program's `with` blocks can overlap on one thread without nesting, in asyncio tasks or generators. The
// thread's stack then holds a "switch" mode, which stands for the policy of whichever code is running. This
// returns that policy, as chosen by eagerlayout/runtime/blocks.py. Outside every block it returns the switch
// mode's own policy, which optimises nothing.
const Policy* chosen_policy(const Policy& the_switch);
// Invalidates every thread's cached choice. Called when a block begins or ends under a switch mode.
void forget_choices();

// Pops the top dispatch mode for a scope. Unlike a call to `__torch_dispatch__`, it leaves every other
// dispatch key as it was.
class ModeOff {
 public:
  ModeOff() : mode_(c10::impl::TorchDispatchModeTLS::pop_stack()) {}
  ~ModeOff() {
    c10::impl::TorchDispatchModeTLS::push_non_infra_mode_onto_stack(std::move(mode_));
  }

 private:
  std::shared_ptr<c10::impl::PyObject_TorchDispatchMode> mode_;
};

} // namespace eagerlayout
