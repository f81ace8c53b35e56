#include "torch_headers.h"

#include "backward.h"
#include "overlap.h"

namespace eagerlayout {
namespace {

using c10::impl::TorchDispatchModeTLS;

// Goes up when a block begins or ends under a switch, on any thread.
std::atomic<uint64_t> block_changes = 1;

// A choice, and what it depends on. Only its own thread writes these parts of a thread's state, so reading
// them needs no GIL.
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

PinnedPolicy::PinnedPolicy() {
  const Policy* found = active_policy();
  if (!found || !found->choose) {
    return;
  }
  const Policy* chosen = chosen_policy(*found);
  original_ = TorchDispatchModeTLS::get_state();
  std::vector<std::shared_ptr<c10::impl::PyObject_TorchDispatchMode>> above;
  for (auto top = TorchDispatchModeTLS::pop_stack(); policy_of(top->ptr(&top->pyinterpreter())) != found;
       top = TorchDispatchModeTLS::pop_stack()) {
    above.push_back(top);
  }
  if (chosen != found) {
    above.push_back(chosen->mode);
  }
  std::for_each(above.rbegin(), above.rend(), TorchDispatchModeTLS::push_non_infra_mode_onto_stack);
}

PinnedPolicy::~PinnedPolicy() {
  if (original_) {
    if (!active_policy()) {
      distrust_earlier_nodes();
    }
    TorchDispatchModeTLS::set_state(std::move(*original_));
  }
}

void bind_overlap(py::module_& module) {
  module.def("make_switch", [](py::handle mode, py::object choose) {
    policy_of(mode.ptr())->choose = std::move(choose);
  });
  module.def("forget_choices", [] { ++block_changes; });
  module.def("in_generator", [] { return PyThreadState_Get()->exc_info->previous_item != nullptr; });
}

} // namespace eagerlayout
