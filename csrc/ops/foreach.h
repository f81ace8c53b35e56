// Lowers a `_foreach_*` op, element by element of its lists. Its results and its writes stay pending, and
// later become multi-tensor kernels: see eval/writes.h and eval/multi_tensor.h.
#pragma once

#include "ops/call.h"
#include "ops/rule.h"

namespace eagerlayout {

// Returns false, with nothing done, unless every element has a lowering.
bool run_foreach(const Call& call, const Rule& rule);

} // namespace eagerlayout
