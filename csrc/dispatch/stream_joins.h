// Orders an op after the work that the runtime has deferred for its arguments on other streams.
#pragma once

#include "ops/call.h"

namespace eagerlayout {

// Before an op. Orders it after our work on its arguments on other streams. Returns false if one of its
// streams has no lane for ops, and it must run as stock eager.
bool join_streams(const Call& call);

// After an op. Notes which stream has used its arguments, and allocated its plain results.
void leave_streams(const Call& call);

// Before work whose memory is unknown. Flushes this thread's lanes, and makes the current streams follow
// them.
void join_own_lanes(const char* reason);

} // namespace eagerlayout
