#include "torch_headers.h"

#include <ATen/InferSize.h>
#include <ATen/TensorUtils.h>

#include "cell.h"
#include "views.h"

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

// t() has no arguments.
bool transpose_geometry(const Call& call, Dims& sizes, Dims& strides) {
  const bool is_t = call.count == 1;
  int64_t first = is_t ? 0 : call.argument(1).toInt(), second = is_t ? 1 : call.argument(2).toInt();
  const int64_t rank = sizes.size();
  if ((is_t && rank != 2) || !wrap_dimension(first, rank) || !wrap_dimension(second, rank)) {
    return false;
  }
  std::swap(sizes[first], sizes[second]);
  std::swap(strides[first], strides[second]);
  return true;
}

bool permute_geometry(const Call& call, const at::Tensor& base, Dims& sizes, Dims& strides) {
  Dims order;
  if (!read_integers(call.argument(1), order) || order.size() != sizes.size()) {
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

// The two functions that the op's own kernel calls, the first of which raises its errors.
bool reshape_geometry(const Call& call, const at::Tensor& base, Dims& sizes, Dims& strides) {
  Dims wanted;
  if (!read_integers(call.argument(1), wanted)) {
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

} // namespace

bool run_simple_view(const Call& call, Rule::View view) {
  if (view == Rule::View::Other || !call.any_cell || !call.all_ordinary || call.tensors[0]->numel() == 0) {
    return false;
  }
  const at::Tensor& base = *call.tensors[0];
  Dims sizes(base.sizes()), strides(base.strides());
  const bool found = view == Rule::View::Transpose ? transpose_geometry(call, sizes, strides)
      : view == Rule::View::Permute                ? permute_geometry(call, base, sizes, strides)
                                                   : reshape_geometry(call, base, sizes, strides);
  if (found) {
    call.finish(make_alias(base, {sizes, strides}, base.storage_offset()));
  }
  return found;
}

void run_view(const Call& call) {
  if (!call.any_cell) {
    return call.redispatch();
  }
  const at::Tensor base = std::move(call.argument(0)).toTensor();
  call.argument(0) = shell_of(base);
  call.redispatch();
  replace_results(call, [&](const at::Tensor& view) { return make_alias(base, view); });
}

} // namespace eagerlayout
