// Computing pending values. Needs the Lock.
#pragma once

#include "base/policy.h"
#include "fusion/demand.h"

namespace eagerlayout {

void evaluate(const Demand& demand, const Policy& policy);
void evaluate(const NodePtr& node, std::optional<IntArrayRef> strides, const Policy& policy);

// Where the node lies in memory, if it does so with `strides`.
std::optional<Location> locate_as(Node& node, IntArrayRef strides);

// The node itself, computed with `strides`; or a copy if it is a buffer in another layout, which its other
// users keep.
NodePtr stored_as(const NodePtr& node, IntArrayRef strides, const Policy& policy);

// A plain tensor through which to read stored_as().
at::Tensor read_node_as(const NodePtr& node, IntArrayRef strides, const Policy& policy);

} // namespace eagerlayout
