// A convolution with its bias, a residual and a ReLU in the backend's own kernel. Needs the Lock.
#pragma once

#include "ops/conv/params.h"

namespace eagerlayout {

// On lifted operands; `residual` may be undefined. Undefined if the backend's kernel cannot be trusted.
at::Tensor convolve_with_relu(
    const ConvolutionCall& call,
    const at::Tensor& input,
    const at::Tensor& weight,
    const at::Tensor& bias,
    const at::Tensor& residual);

} // namespace eagerlayout
