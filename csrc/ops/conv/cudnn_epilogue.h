// A convolution with its bias, a residual add and a ReLU as one call to cuDNN or cuBLAS. Needs the Lock.
#pragma once

#include "base/policy.h"
#include "ops/conv/params.h"

namespace eagerlayout {

// Takes the lifted input, weight, bias and optional residual (see params.h). The result is not set unless the
// library's kernel is known to propagate NaN. Needs a QueueScope.
Operand convolve_with_relu(const ConvolutionCall& call, const Operand (&operands)[4], const Policy& policy);

} // namespace eagerlayout
