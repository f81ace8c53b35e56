#include "torch_headers.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/function.h>

#include "backward.h"
#include "cell.h"
#include "force.h"
#include "recomputation.h"

namespace eagerlayout {

// Libraries bring checkpoints of their own, so this goes by how one must work and by no name.
bool may_be_recomputed() {
  // Without re-entry, both runs save their tensors through hooks.
  if (!at::SavedTensorDefaultHooks::get_tls_state().stack.empty()) {
    return true;
  }
  // With it, the first run is a custom function's `forward`, for which torch turns forward-mode AD off too.
  const c10::AutogradState& state = c10::AutogradState::get_tls_state();
  if (!state.get_grad_mode()) {
    return !state.get_fw_grad_mode() && !state.get_inference_mode();
  }
  // The second is its `backward`, with grad turned back on.
  const auto node = torch::autograd::get_current_node();
  return node && !is_built_in(*node);
}

void fix_arguments(const Call& call, const Rule& rule) {
  const CallLock lock(call, rule);
  for (const at::Tensor* tensor : call.tensors) {
    if (const Cell* cell = cell_of(*tensor); cell && cell->policy != rule.policy && !locate(*cell->node)) {
      force(cell->node, std::nullopt, *cell->policy);
    }
  }
}

} // namespace eagerlayout
