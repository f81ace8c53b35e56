// Float32 matmuls on AMD's processors. MKL leaves their AVX-512 units idle, so oneDNN is two to three times
// as fast there.
#pragma once

#include "ops/call.h"
#include "ops/rule.h"

namespace eagerlayout {

// For `mm` and `addmm`. False, with nothing done, if the op's own kernel should run.
bool run_onednn_matmul(const Call& call, const Rule& rule);

} // namespace eagerlayout
