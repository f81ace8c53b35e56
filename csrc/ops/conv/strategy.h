// Parses a convolution's arguments, and finds its plan: in a cache, or by asking Python.
#pragma once

#include "base/policy.h"
#include "ops/call.h"
#include "ops/conv/params.h"

namespace eagerlayout {

// The backend's name, as a string because torch's Python enum lacks some of the values.
const char* backend_name(at::native::ConvBackend backend);

// `first` is the index of the `stride` argument; from there on, forward and backward take the same
// parameters. Returns null if the op should run as stock eager.
std::shared_ptr<const ConvolutionCall> plan_convolution(
    const Call& call,
    size_t first,
    const at::Tensor& input,
    const at::Tensor& weight,
    const Policy& policy);

} // namespace eagerlayout
