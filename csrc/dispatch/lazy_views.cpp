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
namespace generated = torch::autograd::generated;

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

// A view's geometry, which starts as its base's.
struct Geometry {
  explicit Geometry(const at::Tensor& base)
      : sizes(base.sizes()), strides(base.strides()), offset(base.storage_offset()) {}

  Dims sizes, strides;
  int64_t offset;
};

// The position that a possibly negative index names among `count`, if it is in range.
std::optional<int64_t> wrapped(int64_t index, int64_t count) {
  return index >= -count && index < count ? std::optional(index < 0 ? index + count : index) : std::nullopt;
}

// Uses the same two functions as the op's own kernel. infer_size_dv() raises that kernel's errors.
std::optional<Geometry> reshaped(Keys keys, const at::Tensor& base, c10::SymIntArrayRef shape) {
  const std::optional<IntArrayRef> concrete = c10::asIntArrayRefSlowOpt(shape);
  if (!concrete || !may_view_directly(keys, base)) {
    return std::nullopt;
  }
  const at::DimVector sizes = at::infer_size_dv(*concrete, base.numel());
  const std::optional<at::DimVector> strides = at::detail::computeStride(base.sizes(), base.strides(), sizes);
  if (!strides) {
    return std::nullopt;
  }
  Geometry view(base);
  view.sizes.assign(sizes.begin(), sizes.end());
  view.strides.assign(strides->begin(), strides->end());
  return view;
}

Geometry transposed(const at::Tensor& base, int64_t first, int64_t second) {
  Geometry view(base);
  std::swap(view.sizes[first], view.sizes[second]);
  std::swap(view.strides[first], view.strides[second]);
  return view;
}

// Gives the view an autograd node, if it needs one. `describe` fills in what is particular to the op.
template <class Backward, class Describe>
at::Tensor with_history(at::Tensor view, const at::Tensor& base, Describe describe) {
  if (c10::GradMode::is_enabled() && base.requires_grad()) {
    const auto node = make_autograd_node<Backward>();
    node->set_next_edges(autograd::collect_next_edges(base));
    if constexpr (requires { node->self_sym_sizes; }) {
      node->self_sym_sizes = base.sym_sizes().vec();
    }
    describe(*node);
    autograd::set_history(view, node);
  }
  return view;
}

template <class Backward, class Describe = void (*)(Backward&)>
at::Tensor
tracked_view(const at::Tensor& base, const Geometry& geometry, Describe describe = [](Backward&) {}) {
  const autograd::CreationMeta creation = c10::InferenceMode::is_enabled()
      ? autograd::CreationMeta::INFERENCE_MODE
      : c10::GradMode::is_enabled() ? autograd::CreationMeta::DEFAULT
                                    : autograd::CreationMeta::NO_GRAD_MODE;
  at::Tensor view = autograd::as_view(
      base,
      make_alias(base, {geometry.sizes, geometry.strides}, geometry.offset),
      /*is_bw_differentiable=*/true,
      /*is_fw_differentiable=*/true,
      /*view_func=*/nullptr,
      /*rev_view_func=*/nullptr,
      creation);
  return with_history<Backward>(std::move(view), base, describe);
}

} // namespace

MaybeTensor intercept(at::_ops::view, Keys keys, const at::Tensor& self, c10::SymIntArrayRef shape) {
  const std::optional<Geometry> view = reshaped(keys, self, shape);
  return view ? MaybeTensor(tracked_view<generated::ViewBackward0>(self, *view)) : std::nullopt;
}

MaybeTensor intercept(at::_ops::_unsafe_view, Keys keys, const at::Tensor& self, c10::SymIntArrayRef shape) {
  const std::optional<Geometry> view = reshaped(keys, self, shape);
  if (!view) {
    return std::nullopt;
  }
  return with_history<generated::UnsafeViewBackward0>(
      make_alias(self, {view->sizes, view->strides}, view->offset), self, [](auto&) {});
}

MaybeTensor intercept(at::_ops::reshape, Keys keys, const at::Tensor& self, c10::SymIntArrayRef shape) {
  return has_lazy_storage(self) && self.is_contiguous() ? intercept(at::_ops::view(), keys, self, shape)
                                                        : std::nullopt;
}

MaybeTensor intercept(at::_ops::t, Keys keys, const at::Tensor& self) {
  if (!may_view_directly(keys, self) || self.dim() != 2) {
    return std::nullopt;
  }
  return tracked_view<generated::TBackward0>(self, transposed(self, 0, 1));
}

MaybeTensor
intercept(at::_ops::transpose_int, Keys keys, const at::Tensor& self, int64_t first, int64_t second) {
  if (!may_view_directly(keys, self)) {
    return std::nullopt;
  }
  const std::optional<int64_t> one = wrapped(first, self.dim()), other = wrapped(second, self.dim());
  if (!one || !other) {
    return std::nullopt;
  }
  return tracked_view<generated::TransposeBackward0>(self, transposed(self, *one, *other), [&](auto& node) {
    node.dim0 = first;
    node.dim1 = second;
  });
}

MaybeTensor intercept(at::_ops::permute, Keys keys, const at::Tensor& self, IntArrayRef order) {
  if (!may_view_directly(keys, self) || std::ssize(order) != self.dim()) {
    return std::nullopt;
  }
  Geometry view(self);
  Dims taken;
  for (const int64_t each : order) {
    const std::optional<int64_t> dim = wrapped(each, self.dim());
    if (!dim || contains(taken, *dim)) {
      return std::nullopt;
    }
    view.sizes[taken.size()] = self.sizes()[*dim];
    view.strides[taken.size()] = self.strides()[*dim];
    taken.push_back(*dim);
  }
  return tracked_view<generated::PermuteBackward0>(self, view, [&](auto& node) { node.dims = order.vec(); });
}

MaybeTensor intercept(at::_ops::unsqueeze, Keys keys, const at::Tensor& self, int64_t dim) {
  const std::optional<int64_t> place =
      may_view_directly(keys, self) ? wrapped(dim, self.dim() + 1) : std::nullopt;
  if (!place) {
    return std::nullopt;
  }
  Geometry view(self);
  const int64_t stride = *place == self.dim() ? 1 : view.sizes[*place] * view.strides[*place];
  view.sizes.insert(view.sizes.begin() + *place, 1);
  view.strides.insert(view.strides.begin() + *place, stride);
  return tracked_view<generated::UnsqueezeBackward0>(self, view, [&](auto& node) { node.dim = dim; });
}

MaybeTensor intercept(at::_ops::expand, Keys keys, const at::Tensor& self, c10::SymIntArrayRef shape, bool) {
  const std::optional<IntArrayRef> sizes = c10::asIntArrayRefSlowOpt(shape);
  if (!sizes || !may_view_directly(keys, self) || std::ssize(*sizes) != self.dim()) {
    return std::nullopt;
  }
  Geometry view(self);
  for (size_t dim = 0; dim < sizes->size(); ++dim) {
    if (const int64_t size = (*sizes)[dim]; size != -1 && size != view.sizes[dim]) {
      if (view.sizes[dim] != 1 || size < 1) {
        return std::nullopt;
      }
      view.sizes[dim] = size;
      view.strides[dim] = 0;
    }
  }
  return tracked_view<generated::ExpandBackward0>(self, view);
}

MaybeTensor
intercept(at::_ops::select_int, Keys keys, const at::Tensor& self, int64_t dim, const c10::SymInt& index) {
  const std::optional<int64_t> axis = may_view_directly(keys, self) ? wrapped(dim, self.dim()) : std::nullopt;
  const std::optional<int64_t> place = axis && !index.is_heap_allocated()
      ? wrapped(index.as_int_unchecked(), self.sizes()[*axis])
      : std::nullopt;
  if (!place) {
    return std::nullopt;
  }
  Geometry view(self);
  view.offset += *place * view.strides[*axis];
  view.sizes.erase(view.sizes.begin() + *axis);
  view.strides.erase(view.strides.begin() + *axis);
  return tracked_view<generated::SelectBackward0>(self, view, [&](auto& node) {
    node.dim = dim;
    node.index = index;
  });
}

MaybeTensor intercept(
    at::_ops::slice_Tensor,
    Keys keys,
    const at::Tensor& self,
    int64_t dim,
    const MaybeIndex& start,
    const MaybeIndex& end,
    const c10::SymInt& step) {
  const auto is_symbolic = [](const MaybeIndex& index) { return index && index->is_heap_allocated(); };
  const std::optional<int64_t> axis = may_view_directly(keys, self) ? wrapped(dim, self.dim()) : std::nullopt;
  if (!axis || is_symbolic(start) || is_symbolic(end) || step.is_heap_allocated()) {
    return std::nullopt;
  }
  const int64_t size = self.sizes()[*axis], stride = step.as_int_unchecked();
  const auto bound = [&](const MaybeIndex& index, int64_t otherwise) {
    const int64_t place = index ? index->as_int_unchecked() : otherwise;
    return std::clamp<int64_t>(place < 0 ? place + size : place, 0, size);
  };
  const int64_t first = bound(start, 0), stop = bound(end, size);
  if (first >= stop || stride < 1 || stride > size) {
    return std::nullopt;
  }
  Geometry view(self);
  view.offset += first * view.strides[*axis];
  view.sizes[*axis] = divide_up(stop - first, stride);
  view.strides[*axis] *= stride;
  return tracked_view<generated::SliceBackward0>(self, view, [&](auto& node) {
    node.dim = dim;
    node.start = start;
    node.end = end;
    node.step = step;
  });
}

} // namespace eagerlayout
