#include "fusion/loop_order.h"

namespace eagerlayout {
namespace {

using Op = Instruction::Op;

void order_axes(KernelGraph& kernel) {
  // Order the loops by the strides of the largest load. On a tie, prefer a load in a hidden layout.
  c10::SmallVector<std::pair<int64_t, const Instruction*>, 16> loads;
  for (const Instruction& instruction : kernel.instructions) {
    if (instruction.op == Op::Load) {
      const int64_t priority = 2 * kernel.elements_read(instruction) + instruction.node->from_hidden;
      const auto smaller =
          std::find_if(loads.begin(), loads.end(), [&](auto& other) { return other.first < priority; });
      loads.insert(smaller, {priority, &instruction});
    }
  }
  kernel.axis_order.resize(kernel.axes.size());
  std::iota(kernel.axis_order.rbegin(), kernel.axis_order.rend(), 0);
  sort_dimensions(kernel.axis_order, [&](int64_t a, int64_t b) {
    for (const auto& [priority, load] : loads) {
      const int64_t stride_a = load->layout[a], stride_b = load->layout[b];
      if (stride_a != 0 && stride_b != 0 && stride_a != stride_b) {
        return stride_a > stride_b ? 1 : -1;
      }
    }
    return 0;
  });
}

} // namespace

void order_loops(KernelGraph& kernel, const Tiling& tiling) {
  order_axes(kernel);
  if (!kernel.reduces) {
    return;
  }
  // A reduction with too few results to fill the device is split.
  const int64_t results = kernel.extent(false), length = kernel.extent(true);
  kernel.reduces_rows = kernel.axes.empty() || kernel.axes[kernel.axis_order[0]].reduced;
  kernel.split = kernel.reduces_rows
      ? results < tiling.split_rows_below && length >= tiling.split_row_length
      : results < tiling.split_columns_below && length >= tiling.split_column_length;
}

c10::SmallVector<Root, 2> unfinished_reductions(const KernelGraph& kernel) {
  c10::SmallVector<Root, 2> prerequisites;
  if (!kernel.split) {
    return prerequisites;
  }
  c10::SmallVector<bool, 64> after_reduction;
  for (const Instruction& instruction : kernel.instructions) {
    after_reduction.push_back(
        instruction.op == Op::Reduce ||
        std::any_of(instruction.inputs.begin(), instruction.inputs.end(), [&](int input) {
          return after_reduction[input];
        }));
  }
  const auto reads_result_along_reduction = [&](const Visit& visit) {
    return after_reduction[visit.instruction] && kernel.moves_along(visit, true);
  };
  if (std::none_of(kernel.visits.begin(), kernel.visits.end(), reads_result_along_reduction)) {
    return prerequisites;
  }
  // Store first the reductions that depend on no other reduction, together if they have the same shape.
  for (const Instruction& instruction : kernel.instructions) {
    const auto joins = [&](const Root& other) {
      return other.node.get() != instruction.node && other.node->sizes == instruction.node->sizes;
    };
    if (instruction.op == Op::Reduce && !after_reduction[instruction.inputs[0]] &&
        std::all_of(prerequisites.begin(), prerequisites.end(), joins)) {
      prerequisites.push_back({NodePtr(instruction.node)});
    }
  }
  return prerequisites;
}

} // namespace eagerlayout
