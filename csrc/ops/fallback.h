// The eager fallback: runs an op's own kernel, and leaves its arguments as lazy as its rule allows.
#pragma once

#include "ops/call.h"
#include "ops/rule.h"

namespace eagerlayout {

// For an op of unknown behaviour: every argument becomes plain and safe to write.
void escape_arguments(const Call& call, const char* reason);

// For an op that looks only at sizes, strides and dtypes.
void run_on_metadata(const Call& call);

// For an op that writes the arguments in `rule.written`, only reads the others and keeps none. Lazy arguments
// are replaced by plain read-only aliases, in a layout that the rule's constraint allows.
void run_on_aliases(const Call& call, const Rule& rule);

} // namespace eagerlayout
