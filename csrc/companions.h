// Values that need not be computed yet, but soon will be. One that reads what another kernel reads anyway
// joins that kernel, so that a parameter's gradient costs no pass of its own. Needs the Lock.
#pragma once

#include "node.h"

namespace eagerlayout {

using Companions = c10::SmallVector<NodePtr, 4>;

// The pending reduction that a node is, or that lies a few ops of its own size below it.
Node* reduction_under(Node& node);

// Adds `candidate` if a kernel for `root` would loop over as many elements, and has room.
void offer(Companions& companions, const NodePtr& candidate, Node& root);

// The sums that wait for a kernel to join and might suit this one.
Companions waiting_companions(Node& root);

} // namespace eagerlayout
