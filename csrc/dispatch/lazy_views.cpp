#include "dispatch/lazy_views.h"

#include <ATen/InferSize.h>
#include <ATen/TensorUtils.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/generated/Functions.h>

#include "base/tensors.h"
#include "tensor/lazy_tensor.h"

namespace eagerlayout {
namespace {

namespace autograd = torch::autograd;

bool may_view_directly(c10::DispatchKeySet keys, const at::Tensor& base) {
  if (!has_lazy_storage(base) || !is_ordinary(base) || base.numel() == 0 || !autograd_is_next(keys) ||
      keys.has(c10::DispatchKey::FuncTorchDynamicLayerBackMode)) {
    return false;
  }
  const bool is_usual = base.is_inference()
      ? !base.requires_grad()
      : keys.has_any(c10::autograd_dispatch_keyset) && !base._fw_grad(0).defined() &&
          !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::ADInplaceOrView) &&
          !c10::AutogradState::get_tls_state().get_view_replay_enabled() && !has_node_creation_hooks();
  return is_usual && shortcut_policy();
}

// `describe` fills in the view's autograd node, if it needs one.
template <class Backward, class Describe>
at::Tensor tracked_view(const at::Tensor& base, Strided geometry, Describe describe) {
  const bool grad_mode = c10::GradMode::is_enabled();
  const autograd::CreationMeta creation = c10::InferenceMode::is_enabled()
      ? autograd::CreationMeta::INFERENCE_MODE
      : grad_mode ? autograd::CreationMeta::DEFAULT
                  : autograd::CreationMeta::NO_GRAD_MODE;
  at::Tensor view = autograd::as_view(
      base,
      make_alias(base, geometry, base.storage_offset()),
      /*is_bw_differentiable=*/true,
      /*is_fw_differentiable=*/true,
      /*view_func=*/nullptr,
      /*rev_view_func=*/nullptr,
      creation);
  if (grad_mode && base.requires_grad()) {
    const auto node = make_autograd_node<Backward>();
    node->set_next_edges(autograd::collect_next_edges(base));
    describe(*node);
    autograd::set_history(view, node);
  }
  return view;
}

} // namespace

// Uses the same two functions as the op's own kernel. infer_size_dv() raises that kernel's errors.
MaybeTensor
intercept(at::_ops::view, c10::DispatchKeySet keys, const at::Tensor& self, c10::SymIntArrayRef shape) {
  const std::optional<IntArrayRef> concrete = c10::asIntArrayRefSlowOpt(shape);
  if (!concrete || !may_view_directly(keys, self)) {
    return std::nullopt;
  }
  const at::DimVector sizes = at::infer_size_dv(*concrete, self.numel());
  const std::optional<at::DimVector> strides = at::detail::computeStride(self.sizes(), self.strides(), sizes);
  if (!strides) {
    return std::nullopt;
  }
  return tracked_view<autograd::generated::ViewBackward0>(
      self, {sizes, *strides}, [&](auto& node) { node.self_sym_sizes = self.sym_sizes().vec(); });
}

MaybeTensor
intercept(at::_ops::reshape, c10::DispatchKeySet keys, const at::Tensor& self, c10::SymIntArrayRef shape) {
  return has_lazy_storage(self) && self.is_contiguous() ? intercept(at::_ops::view(), keys, self, shape)
                                                        : std::nullopt;
}

MaybeTensor intercept(
    at::_ops::transpose_int,
    c10::DispatchKeySet keys,
    const at::Tensor& self,
    int64_t first,
    int64_t second) {
  const auto is_dimension = [&](int64_t dim) { return dim >= -self.dim() && dim < self.dim(); };
  if (!may_view_directly(keys, self) || !is_dimension(first) || !is_dimension(second)) {
    return std::nullopt;
  }
  Dims sizes(self.sizes()), strides(self.strides());
  const int64_t one = c10::maybe_wrap_dim(first, self.dim()), other = c10::maybe_wrap_dim(second, self.dim());
  std::swap(sizes[one], sizes[other]);
  std::swap(strides[one], strides[other]);
  return tracked_view<autograd::generated::TransposeBackward0>(self, {sizes, strides}, [&](auto& node) {
    node.dim0 = first;
    node.dim1 = second;
  });
}

} // namespace eagerlayout
