// Convolutions, forward and backward, in the layout that Python routes them to.
#pragma once

#include "call.h"
#include "node.h"

namespace eagerlayout {

// Mirrors eagerlayout.ops.convolution.Lowering.
struct Route {
  // Whether the convolution runs here at all, rather than as stock eager.
  bool managed;
  bool channels_last;
  // Whether it waits, when it needs no gradient, for constants to fold.
  bool deferred;
  // What the backend's own epilogue should take.
  bool fuses_relu, fuses_residual, prepacks;
  // Where set, the bias and its gradient are left to fusion.
  const Primitive* add_bias;
  const Primitive* sum_bias;
  std::string label;
};

// The global switches that a convolution reads, as they were when the program called it.
struct ConvolutionFlags {
  static ConvolutionFlags now();
  bool operator==(const ConvolutionFlags&) const = default;
  bool benchmark, deterministic, cudnn, tf32, mkldnn;
};

// A 1d convolution is described, and run, as a 2d one of height 1.
struct ConvolutionCall {
  // The strides that the backend wants for an operand of this shape.
  Dims layout(IntArrayRef sizes) const {
    return channels_last ? channels_last_strides(sizes) : row_major_strides(sizes);
  }
  // An operand laid out so, as the backend takes it.
  at::Tensor lift(const at::Tensor& operand) const;

  Dims stride, padding, dilation, output_padding;
  bool transposed;
  int64_t groups;
  ConvolutionFlags flags;
  bool channels_last = false;
  // Whether eager would have used another layout.
  bool hidden = false;
  at::MemoryFormat visible_format = at::MemoryFormat::Contiguous;
  std::shared_ptr<const Route> route;
};

// Torch's Python enum lacks some of these names.
const char* backend_name(at::native::ConvBackend backend);

// False, with nothing done, if the op should run as stock eager.
bool run_convolution(const Call& call, const Rule& rule);
bool run_convolution_backward(const Call& call, const Rule& rule);

// Counts and reports a convolution that is about to run.
void note_convolution(const ConvolutionCall& call, int64_t bytes);

// The bare backend call on lifted operands. Needs no Lock.
at::Tensor convolve(
    const ConvolutionCall& call,
    const at::Tensor& input,
    const at::Tensor& weight,
    const at::Tensor& bias);

// A node of shape `sizes` for a backend's result, plus `bias` if given. Needs the Lock.
NodePtr
convolution_result(const ConvolutionCall& call, const at::Tensor& result, IntArrayRef sizes, NodePtr bias);

} // namespace eagerlayout
