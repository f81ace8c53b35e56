#include "dispatch/composites.h"

#include <ATen/SDPBackend.h>
#include <ATen/core/PythonFallbackKernel.h>
#include <ATen/native/Normalization.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/generated/Functions.h>

#include "base/calls.h"
#include "base/tensors.h"
#include "dispatch/linear.h"
#include "dispatch/recomputation.h"
#include "dispatch/serial_pass.h"
#include "tensor/lazy_tensor.h"

namespace eagerlayout {
namespace {

// Whether the program has given one of the ops a kernel for the tensor's device, which a shortcut would skip.
template <class... Ops>
bool is_overridden(const at::Tensor& tensor) {
  using c10::DispatchKey;
  static const std::array ops{handle_of<Ops>()...};
  return std::ranges::any_of(ops, [on_gpu = tensor.is_cuda()](const c10::OperatorHandle& op) {
    return op.hasKernelForDispatchKey(on_gpu ? DispatchKey::CUDA : DispatchKey::CPU) ||
        op.hasKernelForDispatchKey(on_gpu ? DispatchKey::AutogradCUDA : DispatchKey::AutogradCPU);
  });
}

} // namespace

// A call under autocast is left alone, since autocast calls `linear` again after its casts.
MaybeTensor intercept(
    at::_ops::linear op,
    c10::DispatchKeySet keys,
    const at::Tensor& input,
    const at::Tensor& weight,
    const MaybeTensor& bias) {
  if (keys.has_any(c10::autocast_dispatch_keyset) || !is_ordinary(input) || !is_ordinary(weight) ||
      (bias && !is_ordinary(*bias)) || !only_our_mode()) {
    return std::nullopt;
  }
  const bool has_odd_bias = bias &&
      (weight.dim() != 2 || bias->sizes() != weight.sizes().slice(0, 1) || bias->dtype() != weight.dtype());
  if (!has_odd_bias) {
    return run_linear(keys, input, weight, bias);
  }
  // Under any mode torch adds the bias out of place, so this bias would promote or broadcast the result.
  return call_without_mode(op, keys, {input, weight, bias}, "its bias has another dtype or shape");
}

// Under any mode, the backward of indexing checks its indices again, with six launches for each. This skips
// the check. That backward's `self` is a tensor of zeros which has no Python object, unlike the tensors in a
// user's hook.
MaybeTensor intercept(
    at::_ops::index_put,
    c10::DispatchKeySet keys,
    const at::Tensor& self,
    const c10::List<MaybeTensor>& indices,
    const at::Tensor& values,
    bool accumulate) {
  const torch::autograd::Node* node = running_node();
  if (!node || c10::GradMode::is_enabled() || !autograd_is_next(keys) || !only_our_mode() ||
      !is_ordinary(self) || !is_ordinary(values) || self.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj() ||
      node->name() != "IndexBackward0" || is_overridden<at::_ops::index_put, at::_ops::index_put_>(self)) {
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

// Torch reaches native_batch_norm through two more dispatches and an empty tensor, which together take as
// long as recording the op.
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
  const bool is_valid = has_lazy_storage(input) && is_ordinary(input) && input.dim() >= 2 &&
      input.numel() > 0 && eps > 0 && is_per_channel(weight) && is_per_channel(bias) &&
      is_per_channel(running_mean) && is_per_channel(running_var);
  if (!is_valid || !autograd_is_next(keys) || !only_our_mode() ||
      is_overridden<at::_ops::batch_norm, at::_ops::_batch_norm_impl_index>(input) ||
      at::native::_select_batch_norm_backend(
          input, *weight, *bias, *running_mean, *running_var, training, eps) !=
          at::native::BatchNormBackend::Native) {
    return std::nullopt;
  }
  return std::get<0>(
      at::native_batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps));
}

// The fused backends take only a mask whose rows are contiguous. With any other, such as T5's permuted
// position bias, torch writes all the scores out in float32. They have no second derivative, so this is not
// for training.
MaybeTensor intercept(
    at::_ops::scaled_dot_product_attention,
    c10::DispatchKeySet keys,
    const at::Tensor& query,
    const at::Tensor& key,
    const at::Tensor& value,
    const MaybeTensor& mask,
    double dropout,
    bool is_causal,
    std::optional<double> scale,
    bool shares_heads) {
  const auto is_usual = [](const at::Tensor& tensor) {
    return is_ordinary(tensor) && tensor.is_cuda() && tensor.dim() >= 2 && !is_differentiated(tensor);
  };
  if (!mask || !mask->defined() || !is_usual(*mask) || mask->stride(-1) == 1 || mask->size(-1) == 1 ||
      dropout != 0 || is_causal || !is_usual(query) || !is_usual(key) || !is_usual(value) ||
      !autograd_is_next(keys) || !at::isReducedFloatingType(query.scalar_type()) ||
      key.dtype() != query.dtype() || value.dtype() != query.dtype() ||
      (mask->dtype() != query.dtype() && mask->scalar_type() != at::kBool)) {
    return std::nullopt;
  }
  const Policy* policy = shortcut_policy();
  const auto takes_math_path = [&](const at::Tensor& with) {
    return at::_fused_sdp_choice(query, key, value, with, 0, false, scale, shares_heads) ==
        static_cast<int64_t>(at::SDPBackend::math);
  };
  if (!policy || !policy->exact || may_be_recomputed() || !at::globalContext().userEnabledMathSDP() ||
      is_overridden<at::_ops::scaled_dot_product_attention, at::_ops::_scaled_dot_product_attention_math>(
          query) ||
      !takes_math_path(*mask)) {
    return std::nullopt;
  }
  at::Tensor rows = *mask;
  if (rows.scalar_type() == at::kBool) {
    // For cuDNN, torch would hide an element with a finite value, and a row that is all hidden would not be
    // zero.
    rows = at::zeros_like(rows, query.options()).masked_fill(rows.logical_not(), -INFINITY);
  } else if (rows.scalar_type() == at::kBFloat16) {
    // The backends multiply by log2(e), which must not turn the lowest finite value into minus infinity.
    rows = at::where(rows.lt(-0x1p126), rows.mul(0.5), rows);
  }
  rows = rows.clone(at::MemoryFormat::Contiguous);
  if (takes_math_path(rows)) {
    return std::nullopt;
  }
  return at::scaled_dot_product_attention(query, key, value, rows, 0, false, scale, shares_heads)
      .clone(at::MemoryFormat::Contiguous);
}

// A cast goes straight to the interceptor, and gets the autograd node that torch would give it.
MaybeTensor intercept(
    at::_ops::to_dtype,
    c10::DispatchKeySet keys,
    const at::Tensor& self,
    ScalarType dtype,
    bool non_blocking,
    bool,
    std::optional<at::MemoryFormat> format) {
  if (dtype == self.scalar_type() || format || !is_ordinary(self) || !autograd_is_next(keys) ||
      self._fw_grad(0).defined() || !shortcut_policy()) {
    return std::nullopt;
  }
  const bool needs_grad = c10::GradMode::is_enabled() && self.requires_grad();
  if (needs_grad &&
      (!self.is_floating_point() || !c10::isFloatingType(dtype) || self.is_inference() ||
       !keys.has_any(c10::autograd_dispatch_keyset) ||
       keys.has(c10::DispatchKey::FuncTorchDynamicLayerBackMode) || has_node_creation_hooks())) {
    return std::nullopt;
  }
  using torch::autograd::generated::ToCopyBackward0;
  decltype(make_autograd_node<ToCopyBackward0>()) node;
  if (needs_grad) {
    node = make_autograd_node<ToCopyBackward0>();
    node->set_next_edges(torch::autograd::collect_next_edges(self));
    node->self_options = self.options();
  }
  at::Tensor result = [&] {
    const at::impl::MaybeSetTLSOnEntryGuard snapshot;
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const c10::DispatchKeySet below =
        (keys & c10::after_ADInplaceOrView_keyset).add(c10::DispatchKey::BackendSelect);
    return at::_ops::_to_copy::redispatch(below, self, dtype, {}, {}, {}, non_blocking, {});
  }();
  if (node) {
    torch::autograd::set_history(result, node);
  }
  return result;
}

} // namespace eagerlayout
