// Vectorises pointwise kernels that interleave, as a rotary embedding over neighbouring channels does.
//
// Such a kernel's innermost axis runs over the two elements of a pair, and the next over the pairs. An
// operand like `x[..., ::2]` keeps the two axes from merging into one loop, so each element would have loads
// and index arithmetic of its own.
#pragma once

#include "base/target.h"
#include "fusion/kernel_graph.h"

namespace eagerlayout {

// The same kernel with strides that let the two axes merge, and a Pairing on each operand that makes up
// for the change. The result is only for LoopNest: its strides no longer say which elements are read.
std::optional<KernelGraph> merge_pair_axes(const KernelGraph& kernel, const Tiling& tiling);

} // namespace eagerlayout
