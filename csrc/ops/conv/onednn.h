// Folded convolutions on the CPU: oneDNN with prepacked weights, and its activations where they are safe.
#pragma once

#include "eval/cached_weights.h"
#include "ops/conv/params.h"

namespace eagerlayout {

// Reorders a lifted weight (see params.h) into oneDNN's layout, and computes its `gain` and `offset`.
CachedWeights prepack(
    const ConvolutionCall& call,
    const at::Tensor& weight,
    const at::Tensor& bias,
    IntArrayRef input_sizes);

// Returns the result and a bound on it, as in Node::magnitude. `bias` is `weights.bias`, or undefined. With
// an `activation`, the result is undefined unless we can cheaply prove that the activation meets no NaN.
std::pair<at::Tensor, double> convolve_prepacked(
    const ConvolutionCall& call,
    const at::Tensor& input,
    double input_magnitude,
    const CachedWeights& weights,
    const at::Tensor& bias,
    const Node* activation);

} // namespace eagerlayout
