// Runs pending extern nodes, each with as long a chain of pointwise ops as it can absorb.
#pragma once

#include "base/policy.h"
#include "ir/node.h"

namespace eagerlayout {

// Leaves no extern node pending at or below `root`. Needs the Lock and a QueueScope.
void run_extern_calls(Node& root, const Policy& policy);

} // namespace eagerlayout
