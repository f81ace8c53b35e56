// Folded convolutions on the CPU: oneDNN with prepacked weights, and its activations where they are safe.
#pragma once

#include "eval/cached_weights.h"
#include "ops/conv/params.h"

namespace eagerlayout {

// For a lifted weight.
CachedWeights prepack(
    const ConvolutionCall& call,
    const at::Tensor& weight,
    const at::Tensor& bias,
    IntArrayRef input_sizes);

// The result and a bound on its magnitude, as in Node. `bias` is the constant's, or undefined. With an
// `activation`, the result is undefined unless it pays to prove that the activation meets no NaN.
std::pair<at::Tensor, double> convolve_prepacked(
    const ConvolutionCall& call,
    const at::Tensor& input,
    double input_magnitude,
    const CachedWeights& weights,
    const at::Tensor& bias,
    const Node* activation);

} // namespace eagerlayout
