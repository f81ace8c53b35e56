// A convolution's shapes, and whether a kernel of our own runs it. convolution.py and depthwise.py in
// eagerlayout/kernels write those kernels.
#pragma once

#include "route.h"

namespace eagerlayout {

// It borrows all that it refers to.
struct Layer {
  // Mirrors eagerlayout.fusion.convolution.Result.
  enum class Result { Output, InputGradient, WeightGradient };

  // Whether it is routed to such a kernel, and within that kernel's limits.
  bool is_generated() const;
  bool is_generated_depthwise() const {
    return call.groups > 1 && is_generated();
  }
  // How that kernel, or else the backend, wants the weight.
  Dims weight_strides() const;
  // How many positions a kernel has in a result of these sizes: pixels, or strips of them if it is depthwise.
  int64_t positions(IntArrayRef sizes) const;
  // The start of a plan's key, which eagerlayout.fusion.convolution reads.
  Key key(Result result, bool has_bias) const;

  const ConvolutionCall& call;
  IntArrayRef image, weight;
  ScalarType dtype;
};

} // namespace eagerlayout
