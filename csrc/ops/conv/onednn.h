// Folded convolutions on the CPU: oneDNN with prepacked weights, and its activations where they are safe.
#pragma once

#include "eval/cached_weights.h"
#include "eval/library_call.h"
#include "ops/conv/params.h"

namespace eagerlayout {

// Reorders a lifted weight (see params.h) into oneDNN's layout, and computes its `gain` and `offset`.
CachedWeights prepack(
    const ConvolutionCall& call,
    const at::Tensor& weight,
    const at::Tensor& bias,
    IntArrayRef input_sizes);

// Whether it is a float32 SiLU or GELU. For these, oneDNN treats a NaN and an infinity as eager does.
bool is_smooth_activation(const Node& activation);

// The convolution of a lifted input, weight and optional bias, and then such an activation. The weight may be
// prepacked.
at::Tensor convolve_smoothly(const ConvolutionCall& call, Tensors operands, const Node& activation);

// Returns the result and a bound on it, as in Node::magnitude. `bias` is `weights.bias`, or undefined. With a
// ReLU or a hardtanh, the result is undefined unless we can cheaply prove that it meets no NaN.
std::pair<at::Tensor, double> convolve_prepacked(
    const ConvolutionCall& call,
    const at::Tensor& input,
    double input_magnitude,
    const CachedWeights& weights,
    const at::Tensor& bias,
    const Node* activation);

} // namespace eagerlayout
