#include "fusion/region_builder.h"

#include "base/limits.h"

namespace eagerlayout {
namespace {

using Kind = Node::Kind;
using Op = Instruction::Op;

// A broadcast value gets a kernel of its own if it has at least this many elements, and each is repeated at
// least this often.
constexpr int64_t kCostlyElements = 1024;
constexpr int64_t kCostlyRepeats = 8;

// Renumbers the dimensions of an access. A dimension that `rename` maps to -1 is broadcast.
template <class Rename>
Access rename_dims(const Access& access, size_t rank, Rename rename) {
  std::array<int8_t, kMaxRank> names;
  Access renamed;
  for (size_t dim = 0; dim < rank; ++dim) {
    names[dim] = rename(dim);
    if (names[dim] >= 0) {
      renamed.offsets[names[dim]] = access.offsets[dim];
      renamed.indices[names[dim]] = access.indices[dim];
      renamed.index_steps[names[dim]] = access.index_steps[dim];
    }
  }
  for (size_t axis = 0; axis < kMaxAxes; ++axis) {
    if (access.dims[axis] >= 0 && names[access.dims[axis]] >= 0) {
      renamed.dims[axis] = names[access.dims[axis]];
      renamed.steps[axis] = access.steps[axis];
    }
  }
  return renamed;
}

} // namespace

Region RegionBuilder::run(const Demand& demand) && {
  const Dims& sizes = demand.roots[0].node->sizes;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] != 1) {
      root_access.dims[axes.size()] = dim;
      root_access.steps[axes.size()] = 1;
      axes.push_back({sizes[dim], false});
    }
  }
  while (!walk(demand)) {
    if (too_large_) {
      shrink(demand);
    }
    if (!prerequisites_.empty()) {
      // A root that is its own prerequisite would make evaluate() recurse for ever.
      unplannable_ |= std::any_of(demand.roots.begin(), demand.roots.end(), [&](const Root& root) {
        return root.node == prerequisites_[0].node && demand.roots.size() == 1 && !root.destination;
      });
      break;
    }
  }
  return {std::move(*this), std::move(prerequisites_), unplannable_, met_siblings_};
}

bool RegionBuilder::walk(const Demand& demand) {
  instructions.clear();
  visits.clear();
  root_instructions.clear();
  siblings.clear();
  piecewise.reset();
  loads_ = 0;
  for (const Root& root : demand.roots) {
    root_instructions.push_back(visit(*root.node, Access(root_access), -1));
    if (root_instructions.back() == kStop) {
      return false;
    }
  }
  if (const Root& root = demand.roots[0]; root.index) {
    scatter_index = visit_broadcast(*root.index, *root.node, Access(root_access), -1);
    if (scatter_index == kStop) {
      return false;
    }
    // A scatter's kernel is pointwise.
    if (reduces) {
      require(root.node->is_buffer() ? *root.index : *root.node);
      return false;
    }
  }
  if (!visit_siblings(demand)) {
    return false;
  }
  // Each piece's launch must have results of its own.
  if (piecewise &&
      (axes[piecewise_axis].reduced || std::ranges::any_of(instructions, &Instruction::after_rows))) {
    require(*piecewise->node);
    return false;
  }
  return true;
}

// Cuts a region that is too large for one kernel: the node halfway down its deepest chain becomes a
// prerequisite.
void RegionBuilder::shrink(const Demand& demand) {
  Node* root = demand.roots[0].node.get();
  for (const Root& other : demand.roots) {
    root = other.node->depth > root->depth ? other.node.get() : root;
  }
  Node* node = root;
  while (node == root || 2 * node->depth > root->depth) {
    Node* deepest = nullptr;
    for (const NodePtr& input : node->inputs) {
      if (!locate(*input) && !input->inputs.empty() && (!deepest || input->depth > deepest->depth)) {
        deepest = input.get();
      }
    }
    if (!deepest) {
      break;
    }
    node = deepest;
  }
  unplannable_ = node == root;
  require(*node);
}

// Makes the node a prerequisite, and stops the walk.
int RegionBuilder::require(Node& node, std::optional<Dims> strides) {
  prerequisites_.push_back({NodePtr(&node), std::move(strides)});
  return kStop;
}

// Splits an axis in two, with an inner size of `inner`. The walk must then restart.
bool RegionBuilder::split_axis(size_t axis, int64_t inner) {
  if (axes.size() == kMaxAxes) {
    return false;
  }
  for (size_t later = axes.size(); later > axis; --later) {
    root_access.dims[later] = root_access.dims[later - 1];
    root_access.steps[later] = root_access.steps[later - 1];
  }
  root_access.steps[axis] *= inner;
  axes[axis].size /= inner;
  axes.insert(axes.begin() + axis + 1, Axis{inner, axes[axis].reduced});
  return true;
}

// The access that has these addresses in a dense tensor, if each axis lies within one of its dimensions.
std::optional<Access> RegionBuilder::place_axes(
    const AxisStrides& strides,
    int64_t offset,
    Strided dense,
    Placement& placement) const {
  Dims sizes;
  for (const Axis& axis : axes) {
    sizes.push_back(axis.size);
  }
  if (!place({sizes, IntArrayRef(strides.data(), sizes.size())}, offset, dense, placement)) {
    return std::nullopt;
  }
  Access access;
  std::copy(placement.dims.begin(), placement.dims.end(), access.dims.begin());
  std::copy(placement.steps.begin(), placement.steps.end(), access.steps.begin());
  std::copy(placement.offsets.begin(), placement.offsets.end(), access.offsets.begin());
  return access;
}

int RegionBuilder::add(Instruction instruction) {
  if (static_cast<int64_t>(instructions.size()) >= limits.kernel_instructions ||
      loads_ > limits.kernel_operands) {
    too_large_ = true;
    return kStop;
  }
  instruction.after_rows = instruction.op == Op::SumOfRows ||
      std::ranges::any_of(instruction.inputs, [&](int input) { return instructions[input].after_rows; });
  instructions.push_back(std::move(instruction));
  return instructions.size() - 1;
}

// Adds a Load, or a guard or its index, unless the kernel has it.
int RegionBuilder::add_once(Instruction instruction) {
  const auto fields = [](const Instruction& each) {
    return std::tie(
        each.op,
        each.node,
        each.strides,
        each.offset,
        each.guard,
        each.inputs,
        each.index_strides,
        each.low,
        each.high);
  };
  for (size_t i = 0; i < instructions.size(); ++i) {
    if (fields(instructions[i]) == fields(instruction)) {
      return i;
    }
  }
  loads_ += instruction.op == Op::Load;
  return add(std::move(instruction));
}

int RegionBuilder::add_within(const Instruction& index, int guard, int64_t low, int64_t high) {
  const int iota = add_once(index);
  return iota == kStop
      ? kStop
      : add_once({.op = Op::Within, .inputs = {iota}, .guard = guard, .low = low, .high = high});
}

// A mask of the dimensions along which the access is indirect, or out of bounds for some index. An access
// with none, such as that of a per-channel operand under spatial padding, needs no guard, so all the pieces
// of a concatenation can share it.
uint32_t RegionBuilder::irregular_dims(const Node& node, const Access& access) const {
  std::array<int64_t, kMaxRank> last = access.offsets;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    if (access.dims[axis] >= 0) {
      last[access.dims[axis]] += access.steps[axis] * (axes[axis].size - 1);
    }
  }
  uint32_t dims = 0;
  for (size_t dim = 0; dim < node.sizes.size(); ++dim) {
    dims |= (access.offsets[dim] < 0 || last[dim] >= node.sizes[dim] || access.indices[dim] >= 0) << dim;
  }
  return dims;
}

int RegionBuilder::visit(Node& node, const Access& access, int guard) {
  if (guard >= 0 && irregular_dims(node, access) == 0) {
    guard = -1;
  }
  for (const Visit& earlier : visits) {
    if (earlier.node == &node && earlier.guard == guard && earlier.access == access) {
      return earlier.instruction;
    }
  }
  int instruction = kStop;
  switch (node.kind) {
    case Kind::Buffer:
      instruction = add_once(load_from({&node, node.strides, node.offset}, access, guard));
      break;
    case Kind::View:
      instruction = visit_view(node, access, guard);
      break;
    case Kind::Pointwise:
      instruction = visit_pointwise(node, access, guard);
      break;
    case Kind::Reduction:
      instruction = visit_reduction(node, access, guard);
      break;
    case Kind::Concat:
      instruction = visit_concat(node, access, guard);
      break;
    case Kind::Gather:
      instruction = visit_gather(node, access, guard);
      break;
    case Kind::Constant:
      instruction = add({.op = Op::Constant, .node = &node});
      break;
    case Kind::Iota:
      instruction = access.is_indirect() ? require(node)
                                         : add(
                                               {.op = Op::Iota,
                                                .node = &node,
                                                .strides = address_strides(access, 1),
                                                .offset = access.offsets[0]});
      break;
    case Kind::Extern:
      TORCH_INTERNAL_ASSERT(false, "eagerlayout: an extern node was left for fusion");
  }
  if (instruction != kStop) {
    visits.push_back({&node, access, guard, instruction});
  }
  return instruction;
}

// Visits an input that is broadcast to the shape of `node`, whose access is given.
int RegionBuilder::visit_broadcast(Node& input, const Node& node, const Access& access, int guard) {
  if (input.sizes == node.sizes) {
    return visit(input, access, guard);
  }
  const int64_t lead = node.sizes.size() - input.sizes.size();
  const auto broadcast = [&](int64_t dim) {
    return dim < lead || input.sizes[dim - lead] == 1 ? -1 : dim - lead;
  };
  return visit(input, rename_dims(access, node.sizes.size(), broadcast), guard);
}

int RegionBuilder::visit_pointwise(Node& node, const Access& access, int guard) {
  // A broadcast value is recomputed for each element that reads it, and such a kernel cannot store it. So a
  // costly one that has been recomputed often is stored first.
  if (node.times_computed >= kFreeRecomputations) {
    int64_t repeats = 1;
    for (size_t axis = 0; axis < axes.size(); ++axis) {
      repeats *= access.dims[axis] < 0 && !axes[axis].reduced ? axes[axis].size : 1;
    }
    if (repeats >= kCostlyRepeats && node.numel >= kCostlyElements) {
      return require(node);
    }
  }
  Instruction instruction{.op = Op::Apply, .node = &node};
  for (const NodePtr& input : node.inputs) {
    instruction.inputs.push_back(visit_broadcast(*input, node, access, guard));
    if (instruction.inputs.back() == kStop) {
      return kStop;
    }
  }
  return add(std::move(instruction));
}

int RegionBuilder::visit_reduction(Node& node, const Access& access, int guard) {
  Node& input = *node.inputs[0];
  const auto is_reduced = [&](size_t dim) { return node.dims >> dim & 1; };
  const size_t rank = input.sizes.size();
  // The "free" axes, along which the result is broadcast, can run over the reduced dimensions.
  int64_t free_extent = 1;
  bool free_are_reduced = true;
  bool sums_rows = reduces && !siblings.empty() && node.primitive->role == Primitive::Role::FloatTotal;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    free_extent *= access.dims[axis] < 0 ? axes[axis].size : 1;
    free_are_reduced &= axes[axis].reduced == (access.dims[axis] < 0);
    sums_rows &= axes[axis].reduced == (access.dims[axis] >= 0);
  }
  sums_rows &= !free_are_reduced;
  if (guard >= 0 || access.is_indirect() || (reduces && !free_are_reduced && !sums_rows)) {
    return require(node);
  }
  if (!reduces && free_extent == 1 && axes.size() + std::popcount(node.dims) <= kMaxAxes) {
    for (size_t dim = 0; dim < rank; ++dim) {
      if (is_reduced(dim) && input.sizes[dim] != 1) {
        axes.push_back({input.sizes[dim], true});
        free_extent *= input.sizes[dim];
      }
    }
  }
  const bool is_padded = free_extent * node.numel != input.numel;
  const std::optional<size_t> padded = is_padded && !sums_rows ? axis_to_pad(node, access) : std::nullopt;
  if (is_padded && !padded) {
    return require(node);
  }
  reduces = true;
  for (size_t axis = 0; !sums_rows && axis < axes.size(); ++axis) {
    axes[axis].reduced = access.dims[axis] < 0;
  }

  Dims kept;
  for (size_t dim = 0; dim < rank; ++dim) {
    if (!is_reduced(dim) || node.sizes.size() == rank) {
      kept.push_back(is_reduced(dim) ? -1 : dim);
    }
  }
  Access inner = rename_dims(access, kept.size(), [&](size_t dim) { return kept[dim]; });
  if (padded) {
    const size_t axis = *padded;
    inner.dims[axis] = std::countr_zero(node.dims);
    inner.steps[axis] = 1;
    Instruction index{.op = Op::Iota};
    index.strides[axis] = 1;
    if ((guard = add_within(index, -1, 0, input.sizes[inner.dims[axis]])) == kStop) {
      return kStop;
    }
  } else if (const auto shared = siblings.empty() ? std::nullopt : shared_access_under(node, inner)) {
    inner = *shared;
  } else if (!assign_free_axes(node, inner)) {
    return kStop;
  }
  const int operand = visit(input, inner, guard);
  return operand == kStop ? kStop
                          : add(
                                {.op = sums_rows ? Op::SumOfRows : Op::Reduce,
                                 .node = &node,
                                 .inputs = {operand},
                                 .guard = guard});
}

// The axis, a little longer than its input, that a reduction can run over, as a softmax does under the
// padding of its rows.
std::optional<size_t> RegionBuilder::axis_to_pad(const Node& reduction, const Access& access) const {
  const Primitive::Role role = reduction.primitive->role;
  const auto dims = std::span(access.dims).first(axes.size());
  if (!tiling_.pads_reductions || (role != Primitive::Role::FloatTotal && role != Primitive::Role::Extreme) ||
      std::popcount(reduction.dims) != 1 || std::ranges::count(dims, -1) != 1) {
    return std::nullopt;
  }
  const int64_t length = reduction.inputs[0]->sizes[std::countr_zero(reduction.dims)];
  const size_t axis = std::ranges::find(dims, -1) - dims.begin();
  return length < axes[axis].size && axes[axis].size < 2 * length ? std::optional(axis) : std::nullopt;
}

// Assigns the axes that `access` leaves free to the reduced dimensions, both taken from last to first.
// Returns false if the walk must stop.
bool RegionBuilder::assign_free_axes(Node& reduction, Access& access) {
  const Dims& sizes = reduction.inputs[0]->sizes;
  size_t dim = sizes.size();
  int64_t left = 1, step = 1;
  for (size_t axis = axes.size(); axis-- > 0;) {
    if (access.dims[axis] >= 0) {
      continue;
    }
    while (left == 1) {
      --dim;
      left = reduction.dims >> dim & 1 ? sizes[dim] : 1;
      step = 1;
    }
    if (left % axes[axis].size != 0) {
      if (axes[axis].size % left != 0 || !split_axis(axis, left)) {
        require(reduction);
      }
      return false;
    }
    access.dims[axis] = dim;
    access.steps[axis] = step;
    step *= axes[axis].size;
    left /= axes[axis].size;
  }
  return true;
}

} // namespace eagerlayout
