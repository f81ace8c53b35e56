#include "dispatch/shortcuts.h"

#if __has_include(<ATen/NodeCreationHooks.h>)
#include <ATen/NodeCreationHooks.h>
#endif

#include "base/calls.h"
#include "base/tensors.h"
#include "dispatch/bypass.h"
#include "tensor/lazy_tensor.h"

namespace eagerlayout {
namespace {

std::atomic<bool> shortcut_op_is_replaced = true;

} // namespace

bool autograd_is_next(c10::DispatchKeySet keys) {
  const c10::DispatchKey next = keys.highestPriorityTypeId();
  return next == c10::DispatchKey::AutogradCUDA || next == c10::DispatchKey::AutogradCPU ||
      next == c10::DispatchKey::Python;
}

bool is_differentiated(const at::Tensor& tensor) {
  return (c10::GradMode::is_enabled() && tensor.requires_grad()) || tensor._fw_grad(0).defined();
}

void check_kernels() {
  if (C10_UNLIKELY(process.kernels_may_have_changed) && process.kernels_may_have_changed.exchange(false)) {
    shortcut_op_is_replaced = true;
    PythonCall python;
    shortcut_op_is_replaced = host().attr("check_kernels")().cast<bool>();
  }
}

const Policy* shortcut_policy() {
  const Policy* policy = only_our_mode();
  if (!policy || !policy->skipped.empty() || runtime_is_off()) {
    return nullptr;
  }
  check_kernels();
  return shortcut_op_is_replaced ? nullptr : policy;
}

bool has_node_creation_hooks() {
#if __has_include(<ATen/NodeCreationHooks.h>)
  return !at::impl::NodeCreationHooks::empty();
#else
  return false;
#endif
}

bool may_merge_nodes(const Policy& policy) {
  return policy.exact && !torch::autograd::AnomalyMode::is_enabled() && !has_node_creation_hooks();
}

bool only_raises(const torch::autograd::Node* node) {
  // Only these nodes and the leaves' have the highest priority, and a leaf's has no edges.
  return node && node->sequence_nr() == UINT64_MAX && node->num_outputs() > 0;
}

at::Tensor untracked_view(const at::Tensor& base, Strided geometry) {
  const c10::TensorImpl& source = *base.unsafeGetTensorImpl();
  // A plain view has no read hook, so storage() first waits for any queued write.
  at::Tensor view = has_lazy_storage(base)
      ? make_alias(base, geometry, base.storage_offset())
      : make_tensor(base.storage(), base.scalar_type(), geometry, base.storage_offset());
  if (!base.is_inference() && !view.is_inference()) {
    view.unsafeGetTensorImpl()->set_version_counter(source.version_counter());
  }
  return view;
}

} // namespace eagerlayout
