// Ops that are better run as several others, which then come through the interceptor in turn. Unlike a
// lowering, such a decomposition may call a library, or take lists of any length.
#pragma once

#include "ops/call.h"
#include "ops/rule.h"

namespace eagerlayout {

// Returns false, with nothing done, if the op must run as it is. Our mode must still be on.
bool run_decomposed(const Call& call, const Rule& rule);

} // namespace eagerlayout
