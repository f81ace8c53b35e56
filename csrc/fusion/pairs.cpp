#include "fusion/pairs.h"

namespace eagerlayout {
namespace {

using Op = Instruction::Op;

struct PairAxes {
  // Along the elements of a pair, and from one pair to the next.
  size_t within, across;

  bool merge_for(const AxisStrides& strides) const {
    return strides[across] == 2 * strides[within];
  }
};

// The two innermost axes of the result, if they hold pairs that fill whole vectors.
std::optional<PairAxes> find_pair_axes(const KernelGraph& kernel, const Tiling& tiling) {
  const auto strides_of = [&](const Store& store) {
    return kernel.address_strides(store.access, store.strides);
  };
  const AxisStrides root = strides_of(kernel.stores[0]);
  const auto with_stride = [&](int64_t stride) -> size_t {
    return std::ranges::find(root, stride) - root.begin();
  };
  const PairAxes pair{with_stride(1), with_stride(2)};
  const bool fills_vectors = std::max(pair.within, pair.across) < kernel.axes.size() &&
      kernel.axes[pair.within].size == 2 && 2 * kernel.axes[pair.across].size % tiling.vector == 0;
  const auto merges = [&](const Store& store) { return pair.merge_for(strides_of(store)); };
  return fills_vectors && std::ranges::all_of(kernel.stores, merges) ? std::optional(pair) : std::nullopt;
}

// Turns a load of one element of each pair into a load of both. The other element may lie outside the
// storage, but it is in the same aligned vector, and so is readable. Returns false if it cannot, and `load`
// is then garbage.
bool load_whole_pairs(Instruction& load, const KernelGraph& kernel, PairAxes pair, const Tiling& tiling) {
  // Both elements need the same mask, so the guards that differ within a pair are dropped. The address is the
  // same for both, so whether it is in bounds does not depend on those guards.
  const auto moves_within = [&](int guard) {
    return kernel.instructions[kernel.instructions[guard].inputs[0]].strides[pair.within] != 0;
  };
  while (load.guard >= 0 && moves_within(load.guard)) {
    load.guard = kernel.instructions[load.guard].guard;
  }
  for (int guard = load.guard; guard >= 0; guard = kernel.instructions[guard].guard) {
    if (moves_within(guard)) {
      return false;
    }
  }
  for (size_t axis = 0; axis < kernel.axes.size(); ++axis) {
    if (axis != pair.across && load.strides[axis] % tiling.vector != 0) {
      return false;
    }
  }
  const int64_t size = c10::elementSize(load.node->dtype);
  const int64_t address = reinterpret_cast<int64_t>(load.node->storage.data()) + load.offset * size;
  const int64_t misalignment = address & (tiling.vector_bytes - 1);
  load.pairing = misalignment == 0 ? Pairing::First : Pairing::Second;
  load.offset -= misalignment != 0;
  load.strides[pair.within] = 1;
  return misalignment == 0 || misalignment == size;
}

// Gives an operand strides with which the axes merge, and the Pairing that keeps its elements. False if none
// does.
bool make_mergeable(Instruction& operand, const KernelGraph& kernel, PairAxes pair, const Tiling& tiling) {
  AxisStrides& strides = operand.strides;
  const int64_t within = strides[pair.within], across = strides[pair.across];
  if (!operand.index_strides.empty()) {
    return false;
  }
  const bool varies_along_one_axis = std::ranges::count(strides, 0) == kMaxAxes - 1;
  if (within == 1 && varies_along_one_axis) {
    operand.pairing = Pairing::Remainder;
    strides[pair.across] = 2;
    return true;
  }
  if (within == 0 && across == 1) {
    operand.pairing = Pairing::Quotient;
    for (int64_t& stride : strides) {
      stride *= 2;
    }
    strides[pair.within] = 1;
    return true;
  }
  return within == 0 && across == 2 && operand.op == Op::Load &&
      load_whole_pairs(operand, kernel, pair, tiling);
}

} // namespace

std::optional<KernelGraph> merge_pair_axes(const KernelGraph& kernel, const Tiling& tiling) {
  if (tiling.vector == 1 || kernel.reduces || kernel.scatter_index >= 0) {
    return std::nullopt;
  }
  const std::optional<PairAxes> pair = find_pair_axes(kernel, tiling);
  if (!pair) {
    return std::nullopt;
  }
  KernelGraph result = kernel;
  for (Instruction& each : result.instructions) {
    if (!pair->merge_for(each.strides) && !make_mergeable(each, kernel, *pair, tiling)) {
      return std::nullopt;
    }
  }
  return result;
}

} // namespace eagerlayout
