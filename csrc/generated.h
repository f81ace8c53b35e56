// Pending convolutions as kernels of our own, which also run the pointwise ops after them:
// the tail. Needs the Lock.
#pragma once

#include "affine.h"
#include "layer.h"
#include "plan.h"

namespace eagerlayout {

Layer layer_of(const Node& convolution);

// Whether a kernel can run `link` as well as the ops after it in `tail`.
bool extends_tail(const Link& link, const Links& tail);

// How many ops scale or shift each channel of the convolution's result, before any other does anything to it.
size_t count_affine(const Links& tail);

// Null while it is compiling, or if the convolution does not suit one.
const Kernel* generated_kernel(const Node& convolution, const Links& tail, const Policy& policy);

// The tail's result, channels-last. Undefined if an operand turns out not to be aligned.
at::Tensor launch_generated(
    const Kernel& kernel,
    Node& convolution,
    const at::Tensor& input,
    const at::Tensor& weight,
    const NodePtr& bias,
    const Links& tail,
    const Policy& policy);

} // namespace eagerlayout
