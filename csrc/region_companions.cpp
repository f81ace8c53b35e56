// Lets a region compute the companions that share its inputs.
#include "torch_headers.h"

#include "companions.h"
#include "region.h"

namespace eagerlayout {
namespace {

using Op = Value::Op;

// How far below a companion to look for a value that the region has already.
constexpr int kLevelsSearched = 6;

// The sizes, with 1 for each dimension outside the mask.
Dims sizes_within(Dims sizes, uint32_t dims) {
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    sizes[dim] = dims >> dim & 1 ? sizes[dim] : 1;
  }
  return sizes;
}

} // namespace

const Access* Region::shared_access(const Node& node, int levels) const {
  for (const Visit& visit : visits_) {
    if (visit.node == &node && visit.guard < 0) {
      return &visit.access;
    }
  }
  for (const NodePtr& input : node.inputs) {
    const bool follows = node.kind == Node::Kind::Pointwise && input->sizes == node.sizes && levels > 0;
    if (const Access* access = follows ? shared_access(*input, levels - 1) : nullptr) {
      return access;
    }
  }
  return nullptr;
}

// A shared access to a reduction's input that moves as `kept` does, and whose other axes meet each element of
// the reduced dimensions once, in whatever order.
const Access* Region::shared_access_under(const Node& reduction, const Access& kept) const {
  const Node& input = *reduction.inputs[0];
  const Access* shared = shared_access(input, kLevelsSearched);
  if (!shared || shared->offsets != kept.offsets) {
    return nullptr;
  }
  const AxisStrides addresses =
      address_strides(*shared, row_major_strides(sizes_within(input.sizes, reduction.dims)));
  Dims sizes, strides;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    const int dim = shared->dims[axis];
    if (kept.dims[axis] >= 0 ? dim != kept.dims[axis] || shared->steps[axis] != kept.steps[axis]
                             : dim < 0 || !(reduction.dims >> dim & 1)) {
      return nullptr;
    }
    if (kept.dims[axis] < 0) {
      sizes.push_back(axes[axis].size);
      strides.push_back(addresses[axis]);
    }
  }
  return is_dense(sizes, strides) ? shared : nullptr;
}

// The access that meets a shared input where the region does. Any access would give the right value.
std::optional<Access> Region::access_to(Node& companion) const {
  const Node* reduction = reduction_under(companion);
  const Access* shared = shared_access(reduction ? *reduction->inputs[0] : companion, kLevelsSearched);
  if (!shared || !reduction) {
    return shared ? std::optional(*shared) : std::nullopt;
  }
  const Dims kept = sizes_within(reduction->inputs[0]->sizes, ~reduction->dims);
  Dims strides = row_major_strides(kept);
  for (size_t dim = 0; dim < kept.size(); ++dim) {
    strides[dim] = kept[dim] == 1 ? 0 : strides[dim];
  }
  Placement placement;
  return place_axes(
      address_strides(*shared, strides), 0, {companion.sizes, row_major_strides(companion.sizes)}, placement);
}

bool Region::visit_companions(const Demand& demand) {
  for (const NodePtr& companion : demand.companions) {
    if (const std::optional<Access> access = access_to(*companion)) {
      accompanied_ = true;
      companions_.push_back({companion.get(), *access, -1, kStop});
      if ((companions_.back().value = visit(*companion, *access, -1)) == kStop) {
        return false;
      }
    }
  }
  return true;
}

bool Region::suits_companions() const {
  if (!std::ranges::all_of(companions_, [&](const Visit& visit) { return covers(visit); })) {
    return false;
  }
  if (!reduces) {
    return true;
  }
  // Only a pointwise kernel has tiles for operands in different layouts.
  const auto crosses_memory = [&](const AxisStrides& strides) {
    return !axes.empty() && strides[axis_order[0]] > 1;
  };
  const bool misread = std::ranges::any_of(
      values, [&](const Value& value) { return value.op == Op::Load && crosses_memory(value.strides); });
  const bool miswritten = std::ranges::any_of(stores, [&](const Store& store) {
    return crosses_memory(address_strides(store.access, store.strides));
  });
  return !misread && !miswritten && suits_sums_of_rows();
}

// A program adds up the rows that it holds in registers, and only the last to finish knows the total.
bool Region::suits_sums_of_rows() const {
  if (std::ranges::none_of(values, &Value::after_rows)) {
    return true;
  }
  const auto reads_total_by_row = [&](const Visit& visit) {
    return values[visit.value].after_rows && moves_along(visit, false);
  };
  const auto sums = std::ranges::count(values, Op::SumOfRows, &Value::op);
  return reduces_rows && !split && extent(false) > 1 && sums * extent(true) <= limits.summed_row_elements &&
      std::ranges::none_of(visits_, reads_total_by_row);
}

} // namespace eagerlayout
