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

// Whether it is a ReLU, a hardtanh, or a float32 SiLU or GELU.
bool is_onednn_activation(const Node& node);

// oneDNN's ReLU and hardtanh turn a NaN into a number, and its exact GELU turns infinity into NaN.
bool needs_finite_input(const Node& activation);

// `operands` are a lifted input, weight and optional bias. `prepacked`, if given, replaces the weight.
// Returns the result and a bound on it, as in Node::magnitude. If the activation needs a finite input and we
// cannot cheaply prove that it gets one, the result is undefined.
std::pair<at::Tensor, double> convolve_with_onednn(
    const ConvolutionCall& call,
    Tensors operands,
    double input_magnitude,
    const CachedWeights* prepacked,
    const Node* activation);

} // namespace eagerlayout
