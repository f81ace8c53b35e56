#include "ops/views.h"

#include <ATen/InferSize.h>
#include <ATen/TensorUtils.h>

#include "tensor/lazy_tensor.h"

namespace eagerlayout {
namespace {

bool read_integers(const c10::IValue& list, Dims& integers) {
  for (const c10::IValue& item : list.toListRef()) {
    if (!item.isInt()) {
      return false;
    }
    integers.push_back(item.toInt());
  }
  return true;
}

bool wrap_dimension(int64_t& dim, int64_t rank) {
  dim += dim < 0 ? rank : 0;
  return dim >= 0 && dim < rank;
}

// A view's geometry, which starts as the base's. Each method returns false to leave the call to the op's own
// kernel.
struct ViewGeometry {
  explicit ViewGeometry(const at::Tensor& base)
      : base(base), sizes(base.sizes()), strides(base.strides()), offset(base.storage_offset()) {}

  bool transpose(int64_t first, int64_t second) {
    if (!wrap_dimension(first, base.dim()) || !wrap_dimension(second, base.dim())) {
      return false;
    }
    std::swap(sizes[first], sizes[second]);
    std::swap(strides[first], strides[second]);
    return true;
  }

  bool permute(const c10::IValue& dims) {
    Dims order;
    if (!read_integers(dims, order) || order.size() != sizes.size()) {
      return false;
    }
    for (size_t place = 0; place < order.size(); ++place) {
      int64_t& dim = order[place];
      if (!wrap_dimension(dim, base.dim()) || contains(IntArrayRef(order).slice(0, place), dim)) {
        return false;
      }
      sizes[place] = base.sizes()[dim];
      strides[place] = base.strides()[dim];
    }
    return true;
  }

  // Uses the same two functions as the op's own kernel. infer_size_dv() raises that kernel's errors.
  bool reshape(const c10::IValue& shape) {
    Dims wanted;
    if (!read_integers(shape, wanted)) {
      return false;
    }
    const at::DimVector inferred = at::infer_size_dv(wanted, base.numel());
    const std::optional<at::DimVector> found =
        at::detail::computeStride(base.sizes(), base.strides(), inferred);
    if (found) {
      sizes.assign(inferred.begin(), inferred.end());
      strides.assign(found->begin(), found->end());
    }
    return found.has_value();
  }

  // Handles only non-empty slices with step 1 and non-negative bounds.
  bool slice(int64_t dim, const c10::IValue& start, const c10::IValue& end, const c10::IValue& step) {
    if (!start.isInt() || !end.isInt() || !step.isInt() || step.toInt() != 1 ||
        !wrap_dimension(dim, base.dim())) {
      return false;
    }
    const int64_t first = start.toInt(), stop = std::min(end.toInt(), sizes[dim]);
    if (first < 0 || first >= stop) {
      return false;
    }
    sizes[dim] = stop - first;
    offset += first * strides[dim];
    return true;
  }

  bool change(const Call& call, Rule::View view) {
    switch (view) {
      case Rule::View::Transpose:
        // t() has no other arguments.
        return call.count == 1 ? base.dim() == 2 && transpose(0, 1)
                               : transpose(call.argument(1).toInt(), call.argument(2).toInt());
      case Rule::View::Permute:
        return permute(call.argument(1));
      case Rule::View::Reshape:
        return reshape(call.argument(1));
      case Rule::View::Slice:
        return slice(call.argument(1).toInt(), call.argument(2), call.argument(3), call.argument(4));
      case Rule::View::Other:
        break;
    }
    return false;
  }

  const at::Tensor& base;
  Dims sizes, strides;
  int64_t offset;
};

} // namespace

bool run_simple_view(const Call& call, Rule::View view) {
  if (view == Rule::View::Other || !call.any_lazy || !call.all_ordinary || call.tensors[0]->numel() == 0) {
    return false;
  }
  ViewGeometry geometry(*call.tensors[0]);
  if (!geometry.change(call, view)) {
    return false;
  }
  call.finish(make_alias(geometry.base, {geometry.sizes, geometry.strides}, geometry.offset));
  return true;
}

void run_view(const Call& call) {
  if (!call.any_lazy) {
    return call.redispatch();
  }
  const at::Tensor base = std::move(call.argument(0)).toTensor();
  call.argument(0) = metadata_only(base);
  call.redispatch();
  replace_results(call, [&](const at::Tensor& view) { return make_alias(base, view); });
}

} // namespace eagerlayout
