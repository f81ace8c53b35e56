// Blocks that overlap on one thread, in tasks or generators. The thread's stack then holds its switch, a mode
// that stands for the policy of whichever code is running. eagerlayout/blocks.py makes the choice.
#pragma once

#include "policy.h"

namespace eagerlayout {

// The policy that `the_switch` stands for now. Outside every block that is its own, which optimises nothing.
const Policy* chosen_policy(const Policy& the_switch);

// Replaces the switch by the mode that it stands for, if any. Autograd's threads copy the stack, and cannot
// tell which task started their pass.
class PinnedPolicy {
 public:
  PinnedPolicy();
  ~PinnedPolicy();

 private:
  std::optional<c10::impl::TorchDispatchModeTLS> original_;
};

void bind_overlap(py::module_& module);

} // namespace eagerlayout
