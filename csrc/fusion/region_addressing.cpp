// The nodes that move data without arithmetic. Each only changes how a kernel's axes index its inputs.
#include "fusion/region_builder.h"

namespace eagerlayout {
namespace {

using Op = Instruction::Op;

// A gather computes its pending table at each index, unless it reads at least this share of the table's size.
constexpr int64_t kRecomputedShare = 2;

// The layout in which to store a view's pending base: the hidden layout of the buffer that the base is
// computed from, if the view can be read from that, and otherwise eager's. A vision transformer flattens a
// convolution's result into tokens. In eager's layout those are transposed, and each later residual sum would
// follow them.
Dims strides_for_base(const Node& view) {
  const Node& base = *view.inputs[0];
  const auto carries_layout = [&](const NodePtr& input) {
    return input->from_hidden && input->sizes == base.sizes;
  };
  const Node* source = &base;
  while (source->kind == Node::Kind::Pointwise) {
    const auto input = std::ranges::find_if(source->inputs, carries_layout);
    if (input == source->inputs.end()) {
      break;
    }
    source = input->get();
  }
  if (source != &base && source->is_buffer()) {
    const Dims hidden = iterator_strides(base.sizes, {{source->sizes, source->strides}});
    Dims strides = view.strides;
    int64_t offset = view.offset;
    if (relocate(view.sizes, strides, offset, {base.sizes, view.base_strides}, hidden)) {
      return hidden;
    }
  }
  return view.base_strides;
}

} // namespace

// The access to a view's base. Each of the view's dimensions in the mask `whole_dims` must lie within one of
// the base's, and then any index along it carries over. Along the other dimensions, each axis must.
std::optional<Access> RegionBuilder::through_view(
    const Node& view,
    const Access& access,
    uint32_t whole_dims,
    Placement& placement) const {
  // The axes, and then the view's dimensions.
  Dims sizes, strides;
  int64_t offset = view.offset;
  const AxisStrides along_axes = address_strides(access, view.strides);
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    sizes.push_back(axes[axis].size);
    strides.push_back(has_bit(whole_dims, access.dims[axis]) ? 0 : along_axes[axis]);
  }
  for (size_t dim = 0; dim < view.sizes.size(); ++dim) {
    sizes.push_back(has_bit(whole_dims, dim) ? view.sizes[dim] : 1);
    strides.push_back(view.strides[dim]);
    offset += has_bit(whole_dims, dim) ? 0 : access.offsets[dim] * view.strides[dim];
  }
  if (!place({sizes, strides}, offset, {view.inputs[0]->sizes, view.base_strides}, placement)) {
    return std::nullopt;
  }
  Access inner;
  std::ranges::copy(placement.offsets, inner.offsets.begin());
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    const bool is_whole = has_bit(whole_dims, access.dims[axis]);
    const size_t placed = is_whole ? axes.size() + access.dims[axis] : axis;
    inner.dims[axis] = placement.dims[placed];
    inner.steps[axis] = placement.steps[placed] * (is_whole ? access.steps[axis] : 1);
  }
  for (size_t dim = 0; dim < view.sizes.size(); ++dim) {
    const int64_t base_dim = placement.dims[axes.size() + dim], step = placement.steps[axes.size() + dim];
    if (base_dim < 0) {
      continue;
    }
    inner.offsets[base_dim] += access.offsets[dim] * step;
    if (access.indices[dim] >= 0) {
      if (std::exchange(inner.indices[base_dim], access.indices[dim]) >= 0) {
        return std::nullopt;
      }
      inner.index_steps[base_dim] = access.index_steps[dim] * step;
    }
  }
  return inner;
}

int RegionBuilder::visit_view(Node& node, const Access& access, int guard) {
  Node& base = *node.inputs[0];
  Placement placement;
  if (const std::optional<Access> inner = through_view(node, access, ~uint32_t{0}, placement)) {
    return visit(base, *inner, guard);
  }
  if (const std::optional<Location> location = locate(node)) {
    return add_once(load_from(*location, access, guard));
  }
  // The view merges dimensions of a pending base. Splitting an axis may leave each within one of those.
  if (const std::optional<Access> inner =
          through_view(node, access, irregular_dims(node, access), placement)) {
    return visit(base, *inner, guard);
  }
  const bool can_split = placement.split_dim >= 0 && placement.split_dim < std::ssize(axes);
  return can_split && split_axis(placement.split_dim, placement.split_size)
      ? kStop
      : require(base, strides_for_base(node));
}

int RegionBuilder::visit_gather(Node& node, const Access& access, int guard) {
  Node& table = *node.inputs[0];
  const int dim = node.dims;
  // A table that is read often is stored first. For an upcast, storing the narrower input is enough.
  const bool widens = table.has_role(Primitive::Role::Cast) && table.inputs[0]->bytes() < table.bytes();
  if (kRecomputedShare * node.numel > table.numel && !table.inputs.empty() &&
      !locate(widens ? *table.inputs[0] : table)) {
    return require(widens && !table.inputs[0]->inputs.empty() ? *table.inputs[0] : table);
  }
  const int index = visit_broadcast(*node.inputs[1], node, access, guard);
  if (index == kStop) {
    return kStop;
  }
  Access inner = access;
  inner.offsets[dim] = 0;
  inner.indices[dim] = index;
  inner.index_steps[dim] = 1;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    inner.steps[axis] = access.dims[axis] == dim ? 0 : access.steps[axis];
  }
  return visit(table, inner, guard);
}

int RegionBuilder::visit_concat(Node& node, const Access& access, int guard) {
  const int dim = node.dims;
  if (access.indices[dim] >= 0) {
    return require(node);
  }
  Instruction index{.op = Op::Iota};
  int64_t reach = 0;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    if (access.dims[axis] == dim) {
      index.strides[axis] = access.steps[axis];
      reach += access.steps[axis] * (axes[axis].size - 1);
    }
  }
  int result = kStop;
  // The bounds of each piece, relative to where the access starts.
  int64_t high = -access.offsets[dim];
  for (const NodePtr& piece : node.inputs) {
    const int64_t low = std::exchange(high, high + piece->sizes[dim]);
    if (high <= 0 || low > reach) {
      continue;
    }
    Access inner = access;
    inner.offsets[dim] = -low;
    if (low <= 0 && high > reach) {
      return visit(*piece, inner, guard);
    }
    if (node.inputs.size() > kMaxSelectedPieces) {
      return visit_piecewise(node, access, guard);
    }
    const int within = add_within(index, guard, low, high);
    const int instruction = within == kStop ? kStop : visit(*piece, inner, within);
    if (instruction == kStop) {
      return kStop;
    }
    result = result == kStop ? instruction : add({.op = Op::Select, .inputs = {within, instruction, result}});
    if (result == kStop) {
      return kStop;
    }
  }
  // The access misses every piece only if an outer guard is always false, and the outer concatenation skips
  // such pieces. Storing the node first is a safe default.
  return result == kStop ? require(node) : result;
}

int RegionBuilder::visit_piecewise(Node& node, const Access& access, int guard) {
  const int dim = node.dims;
  const size_t axis = std::ranges::find(access.dims, dim) - access.dims.begin();
  if (piecewise || guard >= 0 || access.is_indirect() || std::ranges::count(access.dims, dim) != 1 ||
      access.steps[axis] != 1 || axes[axis].size != node.sizes[dim]) {
    return require(node);
  }
  for (const NodePtr& piece : node.inputs) {
    if (!locate(*piece)) {
      return require(*piece);
    }
  }
  // The last piece stands for them all in the choice of the loops' order.
  Instruction load = load_from(*locate(*node.inputs.back()), access, guard);
  load.node = &node;
  const int instruction = add_once(std::move(load));
  piecewise = Visit{&node, access, guard, instruction};
  piecewise_axis = axis;
  return instruction;
}

} // namespace eagerlayout
