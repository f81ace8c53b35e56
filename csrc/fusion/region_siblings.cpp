// Horizontal fusion: lets a region also compute the siblings that share its inputs.
#include "fusion/demand.h"
#include "fusion/kernel_graph.h"
#include "fusion/region_builder.h"
#include "fusion/siblings.h"
#include "ir/node.h"

namespace eagerlayout {
namespace {

// How far below a sibling to look for a node that the region has visited already.
constexpr int kLevelsSearched = 6;

// The sizes, with 1 for each dimension outside the mask.
Dims sizes_within(Dims sizes, uint32_t dims) {
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    sizes[dim] = dims >> dim & 1 ? sizes[dim] : 1;
  }
  return sizes;
}

} // namespace

// The access with which the region has already visited `node`, or an input with the same elements at most
// `levels` pointwise ops and reshapes below it.
std::optional<Access> RegionBuilder::shared_access(const Node& node, int levels) const {
  for (const Visit& visit : visits) {
    if (visit.node == &node && visit.guard < 0) {
      return visit.access;
    }
  }
  if (levels == 0) {
    return std::nullopt;
  }
  if (node.kind == Node::Kind::View && node.numel == node.inputs[0]->numel &&
      is_dense(node.sizes, node.strides)) {
    const std::optional<Access> base = shared_access(*node.inputs[0], levels - 1);
    if (!base || base->is_indirect() || base->offsets != Access().offsets) {
      return std::nullopt;
    }
    Placement placement;
    return place_axes(address_strides(*base, node.base_strides), 0, {node.sizes, node.strides}, placement);
  }
  for (const NodePtr& input : node.inputs) {
    const bool follows = node.kind == Node::Kind::Pointwise && input->sizes == node.sizes;
    if (std::optional<Access> access = follows ? shared_access(*input, levels - 1) : std::nullopt) {
      return access;
    }
  }
  return std::nullopt;
}

// A shared access to a reduction's input that agrees with `kept` on the kept dimensions, and whose other axes
// reach each element of the reduced dimensions once, in any order.
std::optional<Access> RegionBuilder::shared_access_under(const Node& reduction, const Access& kept) const {
  const Node& input = *reduction.inputs[0];
  const std::optional<Access> shared = shared_access(input, kLevelsSearched);
  if (!shared || shared->offsets != kept.offsets) {
    return std::nullopt;
  }
  const AxisStrides addresses =
      address_strides(*shared, row_major_strides(sizes_within(input.sizes, reduction.dims)));
  Dims sizes, strides;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    const int dim = shared->dims[axis];
    if (kept.dims[axis] >= 0 ? dim != kept.dims[axis] || shared->steps[axis] != kept.steps[axis]
                             : dim < 0 || !(reduction.dims >> dim & 1)) {
      return std::nullopt;
    }
    if (kept.dims[axis] < 0) {
      sizes.push_back(axes[axis].size);
      strides.push_back(addresses[axis]);
    }
  }
  return is_dense(sizes, strides) ? shared : std::nullopt;
}

// The access to a sibling under which it reads a shared input at the same index as the region does, so that
// the input is loaded once. Any other access would give the right value too.
std::optional<Access> RegionBuilder::access_to(Node& sibling) const {
  const Node* reduction = reduction_under(sibling);
  const std::optional<Access> shared =
      shared_access(reduction ? *reduction->inputs[0] : sibling, kLevelsSearched);
  if (!shared || !reduction) {
    return shared;
  }
  const Dims kept = sizes_within(reduction->inputs[0]->sizes, ~reduction->dims);
  Dims strides = row_major_strides(kept);
  for (size_t dim = 0; dim < kept.size(); ++dim) {
    strides[dim] = kept[dim] == 1 ? 0 : strides[dim];
  }
  Placement placement;
  return place_axes(
      address_strides(*shared, strides), 0, {sibling.sizes, row_major_strides(sibling.sizes)}, placement);
}

bool RegionBuilder::visit_siblings(const Demand& demand) {
  for (const NodePtr& sibling : demand.siblings) {
    if (const std::optional<Access> access = access_to(*sibling)) {
      met_siblings_ = true;
      siblings.push_back({sibling.get(), *access, -1, kStop});
      if ((siblings.back().instruction = visit(*sibling, *access, -1)) == kStop) {
        return false;
      }
    }
  }
  return true;
}

} // namespace eagerlayout
