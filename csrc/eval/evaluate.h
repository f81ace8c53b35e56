// Evaluates pending nodes: by library calls for extern nodes, and by fused kernels or the ATen fallback for
// the rest. Needs the Lock.
#pragma once

#include "base/policy.h"
#include "eval/batch.h"
#include "fusion/demand.h"
#include "ir/operand.h"

namespace eagerlayout {

void evaluate(const Demand& demand, const Policy& policy);
void evaluate(const NodePtr& node, std::optional<IntArrayRef> strides, const Policy& policy);
// The same, but the last launch may be left in `batch`.
void evaluate(const Demand& demand, const Policy& policy, Batch& batch);

// The node's location, if it is already in memory in the layout of `strides`.
std::optional<Location> locate_as(Node& node, IntArrayRef strides);

// A node with the same value that is in memory with `strides`. That is `node` itself, evaluated if need be,
// or a copy if `node` is a buffer in another layout, which its other users keep.
NodePtr stored_as(const NodePtr& node, IntArrayRef strides, const Policy& policy);

// The result of stored_as() as an operand.
Operand read_node_as(const NodePtr& node, IntArrayRef strides, const Policy& policy);

} // namespace eagerlayout
