#include "tensor/reducer.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include "base/extensions.h"
#include "base/policy.h"

namespace eagerlayout {

// Within torch, only the reducer gives a leaf's node such a hook. A communication hook in Python holds the
// GIL, and an op takes our mode off the stack.
bool is_asked_by_reducer(const c10::TensorImpl& tensor) {
  namespace autograd = torch::autograd;
  auto* const node = dynamic_cast<autograd::AccumulateGrad*>(autograd::get_current_node().get());
  const auto is_native = [](const std::unique_ptr<autograd::FunctionPostHook>& hook) {
    return dynamic_cast<const autograd::utils::LambdaPostHook*>(hook.get()) != nullptr;
  };
  return node && !node->post_hooks().empty() && std::ranges::all_of(node->post_hooks(), is_native) &&
      node->variable.mutable_grad().unsafeGetTensorImpl() == &tensor && active_policy() &&
      !PyGILState_Check() && !extension_may_keep_addresses();
}

} // namespace eagerlayout
