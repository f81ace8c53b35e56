// The op handlers for convolution and convolution_backward, which follow the plan that Python chose.
#pragma once

#include "ops/call.h"
#include "ops/rule.h"

namespace eagerlayout {

// False, with nothing done, if the op should run as stock eager.
bool run_convolution(const Call& call, const Rule& rule);
bool run_convolution_backward(const Call& call, const Rule& rule);

} // namespace eagerlayout
