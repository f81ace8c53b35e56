// Views. They read no data, so a view of a lazy tensor is one more alias of its cell.
#pragma once

#include "ops/call.h"
#include "ops/rule.h"

namespace eagerlayout {

// For the commonest views of a lazy tensor, whose geometry is worked out here. It calls no op, so the mode
// may stay on. False, with nothing done, for any other, and for arguments that the op's own kernel must
// reject.
bool run_simple_view(const Call& call, Rule::View view);

// For any view of its first argument, by way of the op's own kernel.
void run_view(const Call& call);

} // namespace eagerlayout
