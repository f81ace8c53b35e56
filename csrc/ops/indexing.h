// The parts of indexing ops that are not nodes: checking the indices, and scattering. Needs an OpScope.
#pragma once

#include "base/policy.h"
#include "ir/node.h"

namespace eagerlayout {

// Whether each of a CPU tensor's elements is at least `low` and below `high`, or else is `ignored`.
bool is_in_range(const at::Tensor& indices, int64_t low, int64_t high, int64_t ignored);

// Has the device fail, as eager's kernels make it for an index out of range, unless a boolean holds.
// `message` is never freed.
void assert_on_device(const NodePtr& condition, const char* message, const Policy& policy);

// As `target.scatter_add_(dim, index, source)`, in the kernel that computes `source`. The index is as for
// make_gather().
void scatter_add(const at::Tensor& target, int dim, NodePtr index, NodePtr source, const Policy& policy);

} // namespace eagerlayout
