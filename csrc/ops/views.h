// View ops. They read no data, so a view of a lazy tensor is one more alias of its lazy storage.
#pragma once

#include "ops/call.h"

namespace eagerlayout {

// For any op that returns views of its first argument. Runs the op's own kernel on a metadata-only tensor.
void run_view(const Call& call);

} // namespace eagerlayout
