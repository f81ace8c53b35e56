// A convolution with its bias, a residual add and a ReLU as one call to cuDNN or cuBLAS. Needs the Lock.
#pragma once

#include "ops/conv/params.h"

namespace eagerlayout {

// Takes lifted operands (see params.h); `residual` may be undefined. The result is undefined unless the
// library's kernel is known to propagate NaN.
at::Tensor convolve_with_relu(
    const ConvolutionCall& call,
    const at::Tensor& input,
    const at::Tensor& weight,
    const at::Tensor& bias,
    const at::Tensor& residual);

} // namespace eagerlayout
