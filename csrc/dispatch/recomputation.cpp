#include "dispatch/recomputation.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "dispatch/backward_thread.h"
#include "eval/evaluate.h"
#include "ops/op_scope.h"
#include "tensor/lazy_tensor.h"

namespace eagerlayout {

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
