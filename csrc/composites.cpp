#include "torch_headers.h"

#include <ATen/native/Normalization.h>
#include <torch/csrc/autograd/function.h>

#include "composites.h"
#include "front.h"
#include "policy.h"
#include "values.h"

namespace eagerlayout {
namespace {

// Then no transform, tracer or autocast has yet to see the call.
bool autograd_is_next(c10::DispatchKeySet keys) {
  const c10::DispatchKey next = keys.highestPriorityTypeId();
  return next == c10::DispatchKey::AutogradCUDA || next == c10::DispatchKey::AutogradCPU ||
      next == c10::DispatchKey::Python;
}

} // namespace

// Under any mode `linear` adds its bias out of place, so that one of another dtype or shape would promote or
// broadcast the result. Autocast calls it again after its casts.
MaybeTensor intercept(
    at::_ops::linear op,
    c10::DispatchKeySet keys,
    const at::Tensor& input,
    const at::Tensor& weight,
    const MaybeTensor& bias) {
  if (!bias || keys.has_any(c10::autocast_dispatch_keyset) ||
      !(is_ordinary(input) && is_ordinary(weight) && is_ordinary(*bias))) {
    return std::nullopt;
  }
  const bool is_odd =
      weight.dim() != 2 || bias->sizes() != weight.sizes().slice(0, 1) || bias->dtype() != weight.dtype();
  if (!is_odd || !only_our_mode()) {
    return std::nullopt;
  }
  torch::jit::Stack stack{input, weight, bias};
  run_without_mode(c10::Dispatcher::singleton().findSchemaOrThrow(op.name, ""), keys, stack);
  return std::move(stack.back()).toTensor();
}

// Under any mode the backward of indexing checks its indices again, with six launches for each. What it adds
// into is its own zeros, which unlike a hook's tensors have never been in Python.
MaybeTensor intercept(
    at::_ops::index_put,
    c10::DispatchKeySet keys,
    const at::Tensor& self,
    const c10::List<MaybeTensor>& indices,
    const at::Tensor& values,
    bool accumulate) {
  const auto node = torch::autograd::get_current_node();
  if (!node || c10::GradMode::is_enabled() || !autograd_is_next(keys) || !only_our_mode() ||
      !is_ordinary(self) || !is_ordinary(values) || self.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj() ||
      node->name() != "IndexBackward0") {
    return std::nullopt;
  }
  for (const MaybeTensor index : indices) {
    if (index && index->defined() && !is_ordinary(*index)) {
      return std::nullopt;
    }
  }
  at::Tensor result = self.clone();
  return at::_index_put_impl_(result, indices, values, accumulate, /*unsafe=*/true);
}

// Torch's way to native_batch_norm makes two more trips through the dispatcher, and an empty tensor, which
// together take as long as recording the op.
MaybeTensor intercept(
    at::_ops::batch_norm,
    c10::DispatchKeySet keys,
    const at::Tensor& input,
    const MaybeTensor& weight,
    const MaybeTensor& bias,
    const MaybeTensor& running_mean,
    const MaybeTensor& running_var,
    bool training,
    double momentum,
    double eps,
    bool) {
  const auto is_per_channel = [&](const MaybeTensor& vector) {
    return vector && is_ordinary(*vector) && vector->sizes() == input.sizes().slice(1, 1);
  };
  const bool is_valid = has_cell(input) && is_ordinary(input) && input.dim() >= 2 && input.numel() > 0 &&
      eps > 0 && is_per_channel(weight) && is_per_channel(bias) && is_per_channel(running_mean) &&
      is_per_channel(running_var);
  if (!is_valid || !autograd_is_next(keys) || !only_our_mode() ||
      at::native::_select_batch_norm_backend(
          input, *weight, *bias, *running_mean, *running_var, training, eps) !=
          at::native::BatchNormBackend::Native) {
    return std::nullopt;
  }
  return std::get<0>(
      at::native_batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps));
}

} // namespace eagerlayout
