// Plans the part of the graph that one kernel computes. Needs the Lock.
#pragma once

#include "base/target.h"
#include "fusion/kernel_graph.h"

namespace eagerlayout {

// The kernel takes all the siblings that share an input with the roots, or none if they do not fit.
Region plan_region(const Demand& demand, const Tiling& tiling);

} // namespace eagerlayout
