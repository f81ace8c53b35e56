#include "base/policy.h"

#include "base/calls.h"
#include "base/report.h"

namespace eagerlayout {
namespace {

using c10::impl::TorchDispatchModeTLS;

// A linked list of all policies. It grows at the head, under the GIL, and is read with no lock.
std::atomic<const Policy*> policies = nullptr;

const PyObject* object_of(const c10::impl::PyObject_TorchDispatchMode& mode) {
  return mode.ptr(&mode.pyinterpreter());
}

// Like policy_at(), but does not resolve a switch mode.
const Policy* own_policy_at(int64_t position) {
  const auto& mode = TorchDispatchModeTLS::get_stack_at(position);
  const Policy* newest = policies.load(std::memory_order_acquire);
  return newest && newest->mode == mode ? newest : policy_of(object_of(*mode));
}

// Incremented when a block begins or ends under a switch mode, on any thread.
std::atomic<uint64_t> block_changes = 1;

// The last result of `Policy::choose` on a thread, and the state that it depends on: the open blocks, the
// contextvars context and the running generators. A PyThreadState's own thread is the only writer of the
// fields read here, so reading them needs no GIL.
struct Choice {
  bool holds_for(const PyThreadState& state) const {
    if (changes != block_changes.load(std::memory_order_relaxed) || context != state.context_ver) {
      return false;
    }
    const _PyErr_StackItem* item = state.exc_info;
    for (const _PyErr_StackItem* known : generators) {
      if (item != known) {
        return false;
      }
      item = item->previous_item;
    }
    return !item;
  }

  uint64_t changes = 0, context = 0;
  // Each running generator or coroutine links an item of its own into the thread's exception stack.
  c10::SmallVector<const _PyErr_StackItem*, 16> generators = {};
  const Policy* policy = nullptr;
};

} // namespace

const Policy* chosen_policy(const Policy& the_switch) {
  static thread_local Choice last;
  const PyThreadState* state = Py_IsInitialized() ? PyGILState_GetThisThreadState() : nullptr;
  if (!state) {
    return &the_switch;
  }
  if (!last.holds_for(*state)) {
    Choice choice{block_changes, state->context_ver};
    for (const _PyErr_StackItem* item = state->exc_info; item; item = item->previous_item) {
      choice.generators.push_back(item);
    }
    ++counters.python_calls;
    PythonCall python;
    const py::object mode = the_switch.choose();
    choice.policy = mode.is_none() ? &the_switch : policy_of(mode.ptr());
    last = std::move(choice);
  }
  return last.policy;
}

void forget_choices() {
  ++block_changes;
}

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
