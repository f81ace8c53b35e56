// Runs a pending convolution as a Triton kernel, with the pointwise ops after it as the epilogue. Needs the
// Lock.
#pragma once

#include "ops/conv/affine.h"
#include "ops/conv/triton_conv.h"

namespace eagerlayout {

TritonConv triton_conv_of(const ConvChain& chain);

// How many per-channel scales and shifts the epilogue begins with. Casts are skipped.
size_t count_affine(Links epilogue);

// The kernel for the whole chain. Null while it is compiling, or if the chain does not suit one.
const Kernel* generated_kernel(const ConvChain& chain, const Policy& policy);

// The chain's result, channels-last. Not set if an operand turns out not to be aligned.
Operand launch_generated(
    const Kernel& kernel,
    const ConvChain& chain,
    const Operand& input,
    const Operand& weight,
    const NodePtr& bias,
    const Policy& policy);

} // namespace eagerlayout
