#include "fusion/region.h"

#include "base/limits.h"
#include "fusion/loop_order.h"
#include "fusion/region_builder.h"
#include "fusion/stores.h"

namespace eagerlayout {
namespace {

using Op = Instruction::Op;

// In a SumOfRows, each thread block adds up the rows that it holds in registers, and only the last block to
// finish knows the total. So the rows must be short, and no instruction may use the total for each row.
bool suits_sums_of_rows(const KernelGraph& kernel, const Tiling& tiling) {
  if (std::ranges::none_of(kernel.instructions, &Instruction::after_rows)) {
    return true;
  }
  const auto reads_total_by_row = [&](const Visit& visit) {
    return kernel.instructions[visit.instruction].after_rows && kernel.moves_along(visit, false);
  };
  const auto sums = std::ranges::count(kernel.instructions, Op::SumOfRows, &Instruction::op);
  return kernel.reduces_rows && !kernel.split && kernel.extent(false) > 1 &&
      sums * kernel.extent(true) <= tiling.summed_row_elements &&
      std::ranges::none_of(kernel.visits, reads_total_by_row);
}

bool suits_siblings(const KernelGraph& kernel, const Tiling& tiling) {
  if (!std::ranges::all_of(kernel.siblings, [&](const Visit& visit) { return kernel.covers(visit); })) {
    return false;
  }
  if (!kernel.reduces) {
    return true;
  }
  // Only a pointwise kernel can tile operands in different layouts. A reduction would access them
  // uncoalesced.
  const auto is_uncoalesced = [&](const AxisStrides& strides) {
    return !kernel.axes.empty() && strides[kernel.axis_order[0]] > 1;
  };
  const bool uncoalesced_load = std::ranges::any_of(kernel.instructions, [&](const Instruction& instruction) {
    return instruction.op == Op::Load && is_uncoalesced(instruction.strides);
  });
  const bool uncoalesced_store = std::ranges::any_of(kernel.stores, [&](const Store& store) {
    return is_uncoalesced(kernel.address_strides(store.access, store.strides));
  });
  // A column reduction also has no vector loads if the columns come in short runs, such as rotary pairs.
  const auto is_short_run = [&](const Axis& inner) {
    return !inner.reduced && inner.size < tiling.tile_extent &&
        kernel.extent(false) > inner.size * tiling.tile_extent;
  };
  return (kernel.axes.empty() || !is_short_run(kernel.axes[kernel.axis_order[0]])) && !uncoalesced_load &&
      !uncoalesced_store && suits_sums_of_rows(kernel, tiling);
}

// A reduction that must be stored first is seldom alone. Those like it, such as the variance beside a mean,
// would be next, and can share its pass over the input.
void add_like_reductions(c10::SmallVector<Root, 2>& prerequisites, const Demand& demand) {
  constexpr size_t kMaxTogether = 3;
  const Node& first = *prerequisites[0].node;
  c10::SmallVector<Node*, 64> met;
  for (const Root& root : demand.roots) {
    met.push_back(root.node.get());
  }
  if (first.kind != Node::Kind::Reduction || prerequisites[0].strides || contains(met, &first)) {
    return;
  }
  for (size_t next = 0; next < met.size() && std::ssize(met) < limits.kernel_instructions; ++next) {
    for (const NodePtr& input : met[next]->inputs) {
      if (contains(met, input.get())) {
        continue;
      }
      met.push_back(input.get());
      if (input->kind == first.kind && input.get() != &first && input->dims == first.dims &&
          input->sizes == first.sizes && input->inputs[0]->sizes == first.inputs[0]->sizes &&
          prerequisites.size() < kMaxTogether) {
        prerequisites.push_back({input});
      }
    }
  }
}

Region build_region(const Demand& demand, const Tiling& tiling) {
  Region region = RegionBuilder(tiling).run(demand);
  if (region.prerequisites.size() == 1) {
    add_like_reductions(region.prerequisites, demand);
  }
  if (region.prerequisites.empty()) {
    order_loops(region.kernel, tiling);
    region.prerequisites = unfinished_reductions(region.kernel);
  }
  if (region.prerequisites.empty()) {
    choose_stores(region.kernel, demand);
  }
  return region;
}

} // namespace

// Siblings are given up one by one, the first in the list first.
Region plan_region(const Demand& demand, const Tiling& tiling) {
  for (Demand attempt = demand;; attempt.siblings = attempt.siblings.slice(1)) {
    Region region = build_region(attempt, tiling);
    if (!region.met_siblings || (region.prerequisites.empty() && suits_siblings(region.kernel, tiling))) {
      return region;
    }
  }
}

} // namespace eagerlayout
