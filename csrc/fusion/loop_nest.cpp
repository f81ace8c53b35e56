#include "fusion/loop_nest.h"

#include <ATen/EmptyTensor.h>

#include "base/tensors.h"

namespace eagerlayout {
namespace {

using Op = Instruction::Op;

enum Stride { kZero, kUnit, kVaries };

int64_t round_up_to_power_of_two(int64_t size) {
  return std::bit_ceil(static_cast<uint64_t>(size));
}

// A tile width that wastes few lanes on an axis of this size.
int64_t tile_width(int64_t size, int64_t widest, const Tiling& tiling) {
  int64_t width = std::clamp(round_up_to_power_of_two(size), tiling.vector, widest);
  while (width > 4 * tiling.vector && 4 * (-size & (width - 1)) > size) {
    width /= 2;
  }
  return width;
}

} // namespace

KernelKind LoopNest::form_groups(const KernelGraph& kernel, c10::ArrayRef<Walk> operands) {
  Dims order = kernel.axis_order;
  if (!kernel.reduces && kernel.scatter_index < 0) {
    const AxisStrides& root = *operands[operands.size() - kernel.stores.size()].strides;
    sort_dimensions(order, [&](int64_t a, int64_t b) { return root[a] > root[b] ? 1 : -1; });
  }
  for (int64_t axis : order) {
    Group& group = kernel.axes[axis].reduced ? r_ : x_;
    const auto continues = [&](const Walk& operand) {
      return (*operand.strides)[axis] == (*operand.strides)[group.back().axis] * group.back().size;
    };
    if (!group.empty() && std::all_of(operands.begin(), operands.end(), continues)) {
      group.back().size *= kernel.axes[axis].size;
    } else {
      group.push_back({kernel.axes[axis].size, axis});
    }
  }
  // A SIMD vector along a short loop would be mostly empty. So such a loop becomes r, and vectors lie along
  // x.
  const auto is_long = [&](const Loop& loop) { return loop.size >= tiling_.shortest_loop; };
  if (kernel.reduces) {
    const bool has_short_rows = kernel.extent(true) < tiling_.shortest_loop && !x_.empty() &&
        is_long(x_[0]) && std::ranges::none_of(kernel.instructions, &Instruction::after_rows);
    return kernel.reduces_rows && !has_short_rows ? KernelKind::Rows : KernelKind::Columns;
  }
  if (const auto first_long = std::ranges::find_if(x_, is_long);
      first_long != x_.begin() && first_long != x_.end()) {
    r_.append(x_.begin(), first_long);
    x_.erase(x_.begin(), first_long);
    return KernelKind::Columns;
  }
  // If an operand is contiguous along another axis than the output, use 2-D tiles, so that both are
  // coalesced.
  for (const Walk& operand : operands) {
    const AxisStrides& strides = *operand.strides;
    const auto inner =
        std::find_if(x_.begin(), x_.end(), [&](auto& loop) { return strides[loop.axis] == 1; });
    if (inner != x_.end() && strides[x_[0].axis] > 1 &&
        std::min(inner->size, x_[0].size) >= tiling_.tile_extent) {
      std::rotate(x_.begin() + 1, inner, inner + 1);
      r_.push_back(x_[0]);
      x_.erase(x_.begin());
      return KernelKind::Tiled;
    }
  }
  // Only a loop of whole vectors lets neighbouring elements share the divisions that split a flat index.
  if (x_.size() > 1 && x_[0].size % tiling_.vector != 0 && x_[0].size >= tiling_.odd_row_length &&
      kernel.extent(false) >= tiling_.odd_row_elements && kernel.scatter_index < 0) {
    r_.push_back(x_[0]);
    x_.erase(x_.begin());
    return KernelKind::Tiled;
  }
  return KernelKind::Flat;
}

// Appends one word to the key: whether the operand is aligned, how many indices it has, its pairing and, for
// each loop, whether its stride is 0, 1 or something else. Only strides of the last kind become arguments,
// and then those of the indices. The indices' instructions follow the word.
void LoopNest::add_address(
    const AxisStrides& strides,
    bool base_aligned,
    Pairing pairing,
    c10::ArrayRef<int> indices,
    IntArrayRef index_strides) {
  bool aligned = base_aligned;
  int64_t code = indices.size() << 1 | static_cast<int64_t>(pairing) << 5;
  int shift = 8;
  for (const Group* group : {&x_, &r_}) {
    // An operand that is dense over a whole group needs only the flat index, and so only the first stride.
    bool dense = true;
    for (size_t i = 1; i < group->size(); ++i) {
      const Loop& inner = (*group)[i - 1];
      dense &= strides[(*group)[i].axis] == strides[inner.axis] * inner.size;
    }
    code |= int64_t{dense} << shift++;
    for (size_t i = 0; i < group->size() && (i == 0 || !dense); ++i) {
      const int64_t stride = strides[(*group)[i].axis];
      const Stride kind = stride == 0 ? kZero : stride == 1 ? kUnit : kVaries;
      code |= int64_t{kind} << shift;
      shift += 2;
      if (kind == kVaries) {
        arguments.push_back(stride);
        aligned &= stride % tiling_.vector == 0;
      }
    }
  }
  for (const int64_t stride : index_strides) {
    arguments.push_back(stride);
    aligned &= stride % tiling_.vector == 0;
  }
  key.push_back(code | aligned);
  key.append(indices.begin(), indices.end());
}

void LoopNest::add_scalar(Node& node, int scalar, ScalarType type) {
  bindings.push_back({&node, scalar, type, arguments.size()});
  arguments.push_back(0);
}

void LoopNest::add_instruction(const Instruction& instruction) {
  key.push_back(static_cast<int64_t>(instruction.op));
  Node* node = instruction.node;
  switch (instruction.op) {
    case Op::Load: {
      const int64_t address = reinterpret_cast<int64_t>(node->storage.data()) +
          instruction.offset * c10::elementSize(node->dtype);
      key.append({static_cast<int64_t>(node->dtype), instruction.guard});
      bindings.push_back({node, -1, at::kLong, arguments.size()});
      arguments.push_back((instruction.offset - node->offset) * c10::elementSize(node->dtype));
      add_address(
          instruction.strides,
          address % tiling_.vector_bytes == 0,
          instruction.pairing,
          instruction.inputs,
          instruction.index_strides);
      return;
    }
    case Op::Iota:
      key.push_back(node != nullptr);
      arguments.push_back(instruction.offset);
      add_address(instruction.strides, instruction.offset % tiling_.vector == 0, instruction.pairing);
      break;
    case Op::Constant:
      key.push_back(static_cast<int64_t>(node->dtype));
      add_scalar(*node, 0, c10::isFloatingType(node->dtype) ? at::toOpMathType(node->dtype) : at::kLong);
      break;
    case Op::Apply:
    case Op::Reduce:
    case Op::SumOfRows:
      key.push_back(node->primitive->id);
      if (instruction.op == Op::Reduce) {
        key.push_back(instruction.guard);
      }
      for (size_t i = 0; i < node->scalars.size(); ++i) {
        add_scalar(*node, i, node->primitive->scalar_types[i]);
      }
      break;
    case Op::Within:
      key.append(
          {instruction.guard,
           instruction.low % tiling_.vector == 0 && instruction.high % tiling_.vector == 0});
      arguments.append({instruction.low, instruction.high});
      break;
    case Op::Select:
      break;
  }
  key.append(instruction.inputs.begin(), instruction.inputs.end());
}

LoopNest::LoopNest(const KernelGraph& kernel, const Tiling& tiling) : tiling_(tiling) {
  c10::SmallVector<Walk, 24> operands;
  for (const Instruction& instruction : kernel.instructions) {
    if (instruction.op == Op::Load || instruction.op == Op::Iota) {
      operands.push_back({&instruction.strides, instruction.offset});
    }
  }
  c10::SmallVector<AxisStrides, 4> store_strides;
  for (const Store& store : kernel.stores) {
    store_strides.push_back(kernel.address_strides(store.access, store.strides));
  }
  for (const AxisStrides& strides : store_strides) {
    operands.push_back({&strides, 0});
  }
  const KernelKind kind = form_groups(kernel, operands);

  for (const Axis& axis : kernel.axes) {
    extents.x *= axis.size;
  }
  int64_t largest_index = extents.x;
  for (const Walk& operand : operands) {
    int64_t reach = 0;
    for (size_t axis = 0; axis < kernel.axes.size(); ++axis) {
      reach += (*operand.strides)[axis] * (kernel.axes[axis].size - 1);
    }
    largest_index = std::max(largest_index, reach + std::abs(operand.offset));
  }
  for (const Instruction& load : kernel.instructions) {
    if (!load.index_strides.empty()) {
      largest_index += at::detail::computeStorageNbytes(load.node->sizes, load.node->strides, 1);
    }
  }
  if (const Store& root = kernel.stores[0]; root.index >= 0) {
    largest_index += at::detail::computeStorageNbytes(root.destination->sizes, root.destination->strides, 1);
  }
  for (const Loop& loop : r_) {
    extents.r *= loop.size;
  }
  extents.x /= extents.r;

  // The key's only size, coarsely rounded, which tile shapes depend on: the row length of a persistent
  // reduction, or the width of a tile. A single row is not worth a kernel for each length.
  int64_t width = 0;
  if (kind == KernelKind::Rows && !kernel.split && extents.x > 1 &&
      extents.r <= tiling_.persistent_row_length) {
    width = std::max(round_up_to_power_of_two(extents.r), tiling_.vector);
  } else if (kind == KernelKind::Columns) {
    const bool is_short = extents.r <= tiling_.short_column && extents.x >= tiling_.many_columns;
    width = is_short ? 0 : tile_width(x_[0].size, tiling_.widest_tile, tiling_);
  } else if (kind == KernelKind::Tiled) {
    width = tile_width(r_[0].size, tiling_.widest_pointwise_tile, tiling_);
  }
  // Only the axis that is contiguous in memory gains from a size that is a multiple of the vector width.
  const bool x_vector = kind != KernelKind::Rows && !x_.empty() && x_[0].size % tiling_.vector == 0;
  const bool r_vector = kind != KernelKind::Columns && !r_.empty() && r_[0].size % tiling_.vector == 0;
  key = {
      static_cast<int64_t>(kind),
      kernel.split,
      largest_index > tiling_.narrow_index,
      width,
      static_cast<int64_t>(x_.size()),
      x_vector,
      static_cast<int64_t>(r_.size()),
      r_vector,
      static_cast<int64_t>(kernel.instructions.size()),
      static_cast<int64_t>(kernel.stores.size())};
  arguments = {extents.x, extents.r};
  for (const Group* group : {&x_, &r_}) {
    for (size_t i = 0; i + 1 < group->size(); ++i) {
      arguments.push_back((*group)[i].size);
    }
  }
  for (const Instruction& instruction : kernel.instructions) {
    add_instruction(instruction);
  }
  for (size_t i = 0; i < kernel.stores.size(); ++i) {
    const Store& store = kernel.stores[i];
    const int64_t offset_bytes = store.offset * c10::elementSize(store.node->dtype);
    const int64_t address =
        offset_bytes + (store.destination ? store.destination->misalignment(kVectorBytes) : 0);
    const size_t indices = store.index >= 0;
    key.append({static_cast<int64_t>(store.node->dtype), store.instruction});
    store_positions.push_back(arguments.size());
    arguments.push_back(offset_bytes);
    add_address(
        store_strides[i],
        address % tiling_.vector_bytes == 0,
        Pairing::None,
        {&store.index, indices},
        {&store.index_stride, indices});
  }
}

} // namespace eagerlayout
