// View ops. They read no data, so a view of a lazy tensor is one more alias of its lazy storage.
#pragma once

#include "ops/call.h"
#include "ops/rule.h"

namespace eagerlayout {

// Computes the geometry of the commonest views of a lazy tensor directly. It calls no op, so the mode may
// stay on. Returns false, with nothing done, for other views and for arguments that the op's own kernel must
// reject.
bool run_simple_view(const Call& call, Rule::View view);

// For any op that returns views of its first argument. Runs the op's own kernel on a metadata-only tensor.
void run_view(const Call& call);

} // namespace eagerlayout
