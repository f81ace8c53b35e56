// Chooses the order of a kernel's loops, and whether its reductions are split among thread blocks.
#pragma once

#include "base/target.h"
#include "fusion/kernel_graph.h"

namespace eagerlayout {

void order_loops(KernelGraph& kernel, const Tiling& tiling);

// Only the last thread block of a split reduction knows the result, so a kernel cannot also broadcast that
// result back along the reduced axes. Returns the reductions that must be stored first for that reason.
c10::SmallVector<Root, 2> unfinished_reductions(const KernelGraph& kernel);

} // namespace eagerlayout
