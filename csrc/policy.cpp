#include "torch_headers.h"

#include "overlap.h"
#include "policy.h"

namespace eagerlayout {
namespace {

using c10::impl::TorchDispatchModeTLS;

// Grows at the head, under the GIL, and is read with no lock.
std::atomic<const Policy*> policies = nullptr;

const PyObject* object_of(const c10::impl::PyObject_TorchDispatchMode& mode) {
  return mode.ptr(&mode.pyinterpreter());
}

const Policy* own_policy_at(int64_t position) {
  const auto& mode = TorchDispatchModeTLS::get_stack_at(position);
  const Policy* newest = policies.load(std::memory_order_acquire);
  return newest && newest->mode == mode ? newest : policy_of(object_of(*mode));
}

} // namespace

void register_policy(Policy* policy) {
  policy->next = policies;
  policies = policy;
}

const Policy* policy_of(const PyObject* mode) {
  const Policy* policy = policies.load(std::memory_order_acquire);
  while (policy && object_of(*policy->mode) != mode) {
    policy = policy->next;
  }
  return policy;
}

const Policy* policy_at(int64_t position) {
  const Policy* policy = own_policy_at(position);
  return C10_UNLIKELY(policy && policy->choose) ? chosen_policy(*policy) : policy;
}

const Policy* active_policy() {
  for (int64_t position = TorchDispatchModeTLS::stack_len(); position-- > 0;) {
    if (const Policy* policy = own_policy_at(position)) {
      return policy;
    }
  }
  return nullptr;
}

const Policy* only_our_mode() {
  return TorchDispatchModeTLS::stack_len() == 1 ? policy_at(0) : nullptr;
}

} // namespace eagerlayout
