// A checkpointed region must compute the same bits twice, or a router inside it sends its tokens elsewhere
// the second time. In between, a kernel may finish compiling, an input may change its layout, and the program
// may leave the block. Only what is bit-identical to eager survives all three, so both runs go as under
// `exact=True`. The ops that compute the region's gradients run once, and are optimised as usual.
#pragma once

#include "ops/call.h"
#include "ops/rule.h"

namespace eagerlayout {

// Whether the op that this thread is calling may be in either run of such a region.
bool may_be_recomputed();

// Computes the arguments that another policy left pending, so that both runs read one result.
void fix_arguments(const Call& call, const Rule& rule);

} // namespace eagerlayout
