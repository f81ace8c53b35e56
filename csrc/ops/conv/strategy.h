// Describes a convolution, and finds the layout that Python routes it to.
#pragma once

#include "base/policy.h"
#include "ops/call.h"
#include "ops/conv/params.h"

namespace eagerlayout {

// Torch's Python enum lacks some of these names.
const char* backend_name(at::native::ConvBackend backend);

// Reads the arguments from `stride` on, which forward and backward share and which begin at `first`. Null if
// the op should run as stock eager.
std::shared_ptr<const ConvolutionCall> plan_convolution(
    const Call& call,
    size_t first,
    const at::Tensor& input,
    const at::Tensor& weight,
    const Policy& policy);

} // namespace eagerlayout
