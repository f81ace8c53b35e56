// The decisions that Python has made under one set of switches, cached.
#pragma once

#include "base/common.h"

namespace eagerlayout {

// Immortal. Each has one dispatch mode object, by which the front recognises it.
struct Policy {
  // Whether a device's pending graphs become kernels.
  bool compiles(c10::Device device) const {
    return device.is_cuda() ? compiles_cuda : compiles_cpu;
  }
  // Whether ops on plain tensors are deferred. If not, only those on lazy ones are.
  bool defers(c10::Device device) const {
    return force || compiles(device);
  }

  // As the dispatcher's stack holds it.
  std::shared_ptr<c10::impl::PyObject_TorchDispatchMode> mode;
  // An eagerlayout.rules.Rules, which answers misses.
  py::object rules;
  bool force, compiles_cpu, compiles_cuda;
  // Whether kernels for the CPU run under Triton's interpreter. If not, its plans replay through ATen.
  bool interprets;
  // The same switches with `exact` on. Null if that changes nothing.
  const Policy* exact;
  // These two are set before the mode is first pushed.
  mutable std::unordered_set<c10::OperatorName> skipped = {};
  // Only the switch has it. It returns the mode of the running code, or None.
  mutable py::object choose = {};
  const Policy* next = nullptr;
};

void register_policy(Policy* policy);

// The policy of a dispatch mode, or null if the mode is not ours.
const Policy* policy_of(const PyObject* mode);

// The policy that the dispatch mode at this position of this thread's stack stands for, or null if the mode
// is not ours.
const Policy* policy_at(int64_t position);

// The policy of our mode anywhere on this thread's stack, be it the switch. Never calls Python.
const Policy* active_policy();

// Our policy, if its mode is alone on the stack.
const Policy* only_our_mode();

// When blocks overlap on one thread, in tasks or generators, the thread's stack holds a switch: a mode that
// stands for the policy of whichever code is running. eagerlayout/runtime/blocks.py makes the choice. Outside
// every block, the switch stands for its own policy, which optimises nothing.
const Policy* chosen_policy(const Policy& the_switch);
// Called when a block begins or ends under a switch.
void forget_choices();

// Takes the top mode off the stack. Unlike a Python handler, this leaves every other dispatch key as it was.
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
