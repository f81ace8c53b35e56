// Walks down from a demand's roots, and turns views, broadcasts, reductions, gathers and concatenations into
// accesses along a kernel's axes.
#pragma once

#include "base/target.h"
#include "fusion/kernel_graph.h"

namespace eagerlayout {

class RegionBuilder : KernelGraph {
 public:
  explicit RegionBuilder(const Tiling& tiling) : tiling_(tiling) {}

  // Sets the kernel's axes and instructions, or else the region's prerequisites.
  Region run(const Demand& demand) &&;

 private:
  // Returned in place of an instruction's index when the walk must stop: an axis was split and the walk
  // restarts, the kernel is too large, or there are prerequisites.
  static constexpr int kStop = -1;

  bool walk(const Demand& demand);
  int visit(Node& node, const Access& access, int guard);
  uint32_t irregular_dims(const Node& node, const Access& access) const;
  std::optional<Access>
  place_axes(const AxisStrides& strides, int64_t offset, Strided dense, Placement& placement) const;
  int visit_broadcast(Node& input, const Node& node, const Access& access, int guard);
  int visit_pointwise(Node& node, const Access& access, int guard);
  int visit_reduction(Node& node, const Access& access, int guard);
  std::optional<size_t> axis_to_pad(const Node& reduction, const Access& access) const;
  bool assign_free_axes(Node& reduction, Access& access);
  int add(Instruction instruction);
  int add_once(Instruction instruction);
  int add_within(const Instruction& index, int guard, int64_t low, int64_t high);
  int require(Node& node, std::optional<Dims> strides = std::nullopt);
  bool split_axis(size_t axis, int64_t inner);
  void shrink(const Demand& demand);

  // In region_addressing.cpp.
  int visit_view(Node& node, const Access& access, int guard);
  std::optional<Access>
  through_view(const Node& view, const Access& access, uint32_t whole_dims, Placement& placement) const;
  int visit_gather(Node& node, const Access& access, int guard);
  int visit_concat(Node& node, const Access& access, int guard);
  int visit_piecewise(Node& node, const Access& access, int guard);

  // In region_siblings.cpp.
  bool visit_siblings(const Demand& demand);
  std::optional<Access> shared_access(const Node& node, int levels) const;
  std::optional<Access> shared_access_under(const Node& reduction, const Access& kept) const;
  std::optional<Access> access_to(Node& sibling) const;

  const Tiling& tiling_;
  c10::SmallVector<Root, 2> prerequisites_;
  int loads_ = 0;
  bool too_large_ = false, unplannable_ = false, met_siblings_ = false;
};

} // namespace eagerlayout
