#include "fusion/kernel_graph.h"

namespace eagerlayout {

AxisStrides KernelGraph::address_strides(const Access& access, IntArrayRef strides) const {
  AxisStrides result{};
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    if (access.dims[axis] >= 0) {
      result[axis] = access.steps[axis] * strides[access.dims[axis]];
    }
  }
  return result;
}

Instruction KernelGraph::load_from(const Location& location, const Access& access, int guard) const {
  const Dims& strides = location.strides;
  Instruction load{
      .op = Instruction::Op::Load,
      .node = location.buffer,
      .guard = guard,
      .strides = address_strides(access, strides),
      .offset = std::inner_product(strides.begin(), strides.end(), access.offsets.begin(), location.offset)};
  load.layout = load.strides;
  for (size_t dim = 0; dim < strides.size(); ++dim) {
    if (access.indices[dim] >= 0 && strides[dim] != 0) {
      load.inputs.push_back(access.indices[dim]);
      load.index_strides.push_back(access.index_steps[dim] * strides[dim]);
      for (size_t axis = 0; axis < axes.size(); ++axis) {
        if (access.dims[axis] == static_cast<int>(dim) && access.steps[axis] == 0) {
          load.layout[axis] = load.index_strides.back();
        }
      }
    }
  }
  return load;
}

KernelGraph KernelGraph::for_piece(Node& piece, int64_t start) const {
  KernelGraph part = *this;
  part.axes[piecewise_axis].size = piece.sizes[piecewise->node->dims];
  for (Instruction& instruction : part.instructions) {
    instruction.offset += start * instruction.strides[piecewise_axis];
  }
  for (Store& store : part.stores) {
    store.offset = start * address_strides(store.access, store.strides)[piecewise_axis];
  }
  part.instructions[piecewise->instruction] = load_from(*locate(piece), piecewise->access, -1);
  return part;
}

int64_t KernelGraph::extent(bool reduced) const {
  int64_t product = 1;
  for (const Axis& axis : axes) {
    product *= axis.reduced == reduced ? axis.size : 1;
  }
  return product;
}

int64_t KernelGraph::elements_read(const Instruction& load) const {
  int64_t elements = 1;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    elements *= load.layout[axis] != 0 ? axes[axis].size : 1;
  }
  return elements;
}

bool KernelGraph::moves_along(const Visit& visit, bool reduced_axes) const {
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    if (axes[axis].reduced == reduced_axes && visit.access.dims[axis] >= 0) {
      return true;
    }
  }
  return false;
}

bool KernelGraph::covers(const Visit& visit) const {
  const Access& access = visit.access;
  const Dims strides = row_major_strides(visit.node->sizes);
  Dims axis_sizes, axis_strides;
  bool any_reduced = false, all_reduced = true;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    const bool moves = access.dims[axis] >= 0;
    if (moves) {
      axis_sizes.push_back(axes[axis].size);
      axis_strides.push_back(access.steps[axis] * strides[access.dims[axis]]);
    }
    if (axes[axis].reduced) {
      any_reduced |= moves;
      all_reduced &= moves;
    } else if (!moves && !instructions[visit.instruction].after_rows) {
      return false;
    }
  }
  return visit.guard < 0 && !access.is_indirect() && (all_reduced || !any_reduced) &&
      c10::multiply_integers(axis_sizes) == visit.node->numel && is_dense(axis_sizes, axis_strides);
}

Dims KernelGraph::natural_strides(const Node& node, const Access& access) const {
  Dims order;
  for (int64_t axis : axis_order) {
    if (access.dims[axis] >= 0 && access.steps[axis] == 1) {
      order.push_back(access.dims[axis]);
    }
  }
  for (size_t dim = node.sizes.size(); dim-- > 0;) {
    if (node.sizes[dim] == 1) {
      order.push_back(dim);
    }
  }
  return dense_strides(node.sizes, order);
}

bool KernelGraph::is_stored(const Node* node) const {
  return std::ranges::any_of(stores, [&](const Store& store) {
    return store.node.get() == node && (!store.destination || performs_pending_writes);
  });
}

int KernelGraph::readers_of(const Node& node) const {
  size_t readers = 0;
  for (const Node* reader : computed) {
    readers += std::ranges::count(reader->inputs, &node, &Use::get);
  }
  return readers;
}

c10::SmallVector<const Node*, 32> KernelGraph::survivors() const {
  c10::SmallVector<const Node*, 32> found;
  for (Node* node : computed) {
    if (!is_stored(node) && node->uses != readers_of(*node)) {
      found.push_back(node);
    }
  }
  for (size_t next = 0; next < found.size(); ++next) {
    for (const NodePtr& input : found[next]->inputs) {
      if (!is_stored(input.get()) && !contains(found, input.get())) {
        found.push_back(input.get());
      }
    }
  }
  return found;
}

} // namespace eagerlayout
