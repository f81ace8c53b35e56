// Convolutions as our own Triton kernels: their limits, keys and launches. conv_dense.py and
// conv_depthwise.py in eagerlayout/codegen/triton/ generate the kernels.
#pragma once

#include "base/policy.h"
#include "device/kernel.h"
#include "ir/kernel_arguments.h"
#include "ops/conv/params.h"

namespace eagerlayout {

// One convolution's shapes. It owns nothing that it refers to.
struct TritonConv {
  // Mirrors eagerlayout.ir.convolution.Result.
  enum class Result { Output, InputGradient, WeightGradient };

  // Whether the convolution is within the Triton kernels' limits.
  bool fits_kernel() const;
  // Whether this call should use the Triton kernel, if that is compiled. Needs the Lock.
  bool wants_kernel(Result result) const;
  // The weight's layout for the Triton kernel, or else for the library.
  Dims weight_strides() const;
  // The kernel slot's key, up to the epilogue. eagerlayout.ir.convolution.decode reads it.
  Key key(Result result, bool has_bias) const;

  // By result, `source` and `other` are: for Output, the input and the weight; for InputGradient, the
  // output's gradient and the weight; for WeightGradient, the input and the output's gradient. The weight has
  // weight_strides(). Images are channels-last, and so is the result. In 1d it gets a height of 1.
  struct Operands {
    const Operand &source, &other;
    const Operand* bias = nullptr;
    // The kernel's arguments for the ops after the convolution.
    const KernelArguments* epilogue = nullptr;
  };
  // Not set if an operand is not aligned. Needs the Lock and a QueueScope.
  Operand run(const Kernel& kernel, Result result, const Operands& operands, const Policy& policy) const;

  const ConvolutionCall& call;
  IntArrayRef image, weight;
  ScalarType dtype;
};

} // namespace eagerlayout
