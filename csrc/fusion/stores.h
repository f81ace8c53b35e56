// Chooses which values a kernel materialises, and in which layouts.
#pragma once

#include "fusion/kernel_graph.h"

namespace eagerlayout {

// Stores the roots and the siblings. Also stores each intermediate that has other uses, if recomputing it
// would read over 1.25 times its own bytes or it has been recomputed often.
void choose_stores(KernelGraph& kernel, const Demand& demand);

} // namespace eagerlayout
