#include "dispatch/recomputation.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "dispatch/backward_thread.h"
#include "eval/evaluate.h"
#include "ops/op_scope.h"
#include "tensor/lazy_tensor.h"

namespace eagerlayout {
namespace {

// The threads that have entered `inference_mode` inside a custom function's `forward`. Needs the Lock.
struct MaskedForwards {
  std::vector<unsigned long> threads;
};
// Whether there are any, so that other programs need not take the Lock to ask.
std::atomic<bool> any_masked_forwards = false;

bool in_masked_forward() {
  const Lock lock;
  return contains(immortal<MaskedForwards>().threads, PyThread_get_thread_ident());
}

} // namespace

void set_masked_forwards(const py::dict& threads) {
  // The dict is read only now, since other threads may change it during the wait for the Lock.
  const Lock lock;
  std::vector<unsigned long>& known = immortal<MaskedForwards>().threads;
  known.clear();
  for (const auto& entry : threads) {
    known.push_back(entry.second.cast<unsigned long>());
  }
  any_masked_forwards = !known.empty();
}

// Libraries have their own implementations of checkpointing, so this tests for the mechanisms that any of
// them must use.
bool may_be_recomputed() {
  // With `use_reentrant=False`, both runs save their tensors through hooks.
  if (!at::SavedTensorDefaultHooks::get_tls_state().stack.empty()) {
    return true;
  }
  // With `use_reentrant=True`, the first run is a custom function's `forward`, for which torch turns
  // forward-mode AD off. The second is that function's `backward`.
  const c10::AutogradState& state = c10::AutogradState::get_tls_state();
  if (!state.get_fw_grad_mode() && !state.get_inference_mode()) {
    return true;
  }
  if (C10_UNLIKELY(any_masked_forwards.load(std::memory_order_relaxed)) && in_masked_forward()) {
    return true;
  }
  const auto node = torch::autograd::get_current_node();
  return node && !is_built_in(*node) && typeid(*node) != typeid(torch::autograd::AccumulateGrad);
}

void evaluate_pending_arguments(const Call& call, const Rule& rule) {
  const OpScope scope(call, rule);
  for (const at::Tensor* tensor : call.tensors) {
    if (const LazyStorage* lazy = lazy_storage_of(*tensor);
        lazy && lazy->policy != rule.policy && !locate(*lazy->node)) {
      evaluate(lazy->node, std::nullopt, *lazy->policy);
    }
  }
}

} // namespace eagerlayout
