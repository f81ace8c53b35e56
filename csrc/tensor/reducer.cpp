#include "tensor/reducer.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include "base/extensions.h"
#include "base/policy.h"
#include "base/state.h"
#include "ir/write_barrier.h"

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

bool is_bucket_write(const c10::OperatorHandle& op, c10::ArrayRef<const at::Tensor*> tensors) {
  const c10::TensorImpl* gradient = std::exchange(thread_state.reduced_gradient, nullptr);
  return op.schema().name() == "aten::mul" && op.schema().overload_name() == "out" && !tensors.empty() &&
      tensors[0]->unsafeGetTensorImpl() == gradient && (tensors[0]->is_cuda() || process.queues_on_cpu);
}

void issue_bucket_writes(c10::ArrayRef<const at::Tensor*> tensors) {
  if (!process.has_bucket_writes.load(std::memory_order_relaxed)) {
    return;
  }
  const Lock lock;
  for (const at::Tensor* tensor : tensors) {
    const c10::Storage& storage = tensor->unsafeGetTensorImpl()->unsafe_storage();
    if (const BorrowedStorage* borrowed = find_record(storage.unsafeGetStorageImpl());
        borrowed && borrowed->is_bucket) {
      release(storage, "a bucket was read during the backward pass");
    }
  }
}

} // namespace eagerlayout
