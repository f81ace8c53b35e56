// Float32 matmuls on AMD's processors. MKL leaves their AVX-512 units idle, so oneDNN is two to three times
// as fast there.
#pragma once

#include "base/policy.h"
#include "ops/call.h"

namespace eagerlayout {

// For `mm` or `addmm` of plain tensors. False, with nothing done, if the op's own kernel should run.
bool multiply_with_onednn(const Call& call, const Policy& policy);

} // namespace eagerlayout
