// Convolutions, forward and backward, in the layout that Python routes them to.
#pragma once

#include "ops/call.h"
#include "ops/rule.h"

namespace eagerlayout {

// False, with nothing done, if the op should run as stock eager.
bool run_convolution(const Call& call, const Rule& rule);
bool run_convolution_backward(const Call& call, const Rule& rule);

} // namespace eagerlayout
