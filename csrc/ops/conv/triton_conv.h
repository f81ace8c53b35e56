// A convolution's shapes, and whether a kernel of our own runs it. dense.py and depthwise.py in
// eagerlayout/kernels write those kernels.
#pragma once

#include "device/kernel.h"
#include "ops/conv/params.h"

namespace eagerlayout {

// It borrows all that it refers to.
struct TritonConv {
  // Mirrors eagerlayout.fusion.convolution.Result.
  enum class Result { Output, InputGradient, WeightGradient };

  // Whether it is within the limits of such a kernel.
  bool fits_kernel() const;
  // Whether to launch it now, if it is compiled. Needs the Lock.
  bool wants_kernel(Result result) const;
  // How that kernel, or else the backend, wants the weight.
  Dims weight_strides() const;
  // The start of a plan's key, which eagerlayout.fusion.convolution reads.
  Key key(Result result, bool has_bias) const;

  // `source` is the input, or for the input's gradient the output's. `other` is the weight as the kernel
  // wants it, or for the weight's gradient the output's. Images are channels-last, and so is the result.
  struct Operands {
    const at::Tensor &source, &other;
    const at::Tensor* bias = nullptr;
    // The kernel's arguments for the ops after the convolution.
    IntArrayRef epilogue = {};
  };
  // Undefined if an operand is not aligned. Needs the Lock and QueueScope.
  at::Tensor run(const Kernel& kernel, Result result, const Operands& operands) const;

  const ConvolutionCall& call;
  IntArrayRef image, weight;
  ScalarType dtype;
};

} // namespace eagerlayout
