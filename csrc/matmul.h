// Matrix products whose rows miss the alignment that tensor cores need run on operands with padded rows.
#pragma once

#include "call.h"

namespace eagerlayout {

// For mm and addmm. False, with nothing done, if the op should run as stock eager.
bool run_aligned_matmul(const Call& call, const Rule& rule);

} // namespace eagerlayout
