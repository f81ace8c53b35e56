// Lowers a `_foreach_*` op, element by element of its lists. Its results and its writes stay pending, and
// later become multi-tensor kernels: see eval/writes.h and eval/multi_tensor.h.
#pragma once

#include "ops/call.h"
#include "ops/rule.h"

namespace eagerlayout {

// Small elements, and any that have no lowering, take the op's own kernel. Returns false, with nothing done,
// if all do.
bool run_foreach(const Call& call, const Rule& rule);

} // namespace eagerlayout
