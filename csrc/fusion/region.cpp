#include "fusion/region.h"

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
  return !uncoalesced_load && !uncoalesced_store && suits_sums_of_rows(kernel, tiling);
}

Region build_region(const Demand& demand, const Tiling& tiling) {
  Region region = RegionBuilder().run(demand);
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

Region plan_region(const Demand& demand, const Tiling& tiling) {
  Region region = build_region(demand, tiling);
  if (!region.met_siblings || (region.prerequisites.empty() && suits_siblings(region.kernel, tiling))) {
    return region;
  }
  Demand alone = demand;
  alone.siblings = {};
  return build_region(alone, tiling);
}

} // namespace eagerlayout
