// A convolution's arguments, and the strategy that Python chose for it.
#pragma once

#include "base/strides.h"
#include "ir/primitive.h"
#include "ops/conv/shape_history.h"

namespace eagerlayout {

// Mirrors eagerlayout.ops.convolution.Lowering.
struct ConvPlan {
  // Whether the convolution runs here at all, rather than as stock eager.
  bool managed;
  bool channels_last;
  // Whether it waits, when it needs no gradient, for constants to fold.
  bool deferred;
  // Whether an unpadded one and its gradients are run as matrix products, which cost the host less.
  bool as_matmul;
  // Whether one that waits is run as im2col.h describes.
  bool im2col;
  // Whether it is run by a kernel of our own: see triton_conv.h. The bias is then always left to fusion.
  bool generated, generates_weight_gradient;
  // If not zero, the library's kernel is the faster, and ours serves only as shape_history.h describes, or if
  // this is negative, never.
  int64_t launches_per_size;
  // Whether ours is the faster all the same where it takes in a norm.
  bool generates_for_norm;
  // Whether cuDNN's fused call should take a ReLU and a residual.
  bool has_cudnn_epilogue;
  // Whether oneDNN runs it, with prepacked weights.
  bool prepacks;
  // Where set, the bias and its gradient are left to fusion.
  const Primitive* add_bias;
  const Primitive* sum_bias;
  std::string label;

  mutable ShapeHistory shape_history = {};
};

// The global switches that a convolution reads, as they were when the program called it.
struct ConvolutionFlags {
  static ConvolutionFlags now();
  bool operator==(const ConvolutionFlags&) const = default;
  int64_t bits() const {
    return benchmark | deterministic << 1 | cudnn << 2 | tf32 << 3 | mkldnn << 4;
  }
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
  // Whether to run it as a matrix product now.
  bool is_matmul() const;
  bool is_generated_depthwise() const {
    return generated && groups > 1;
  }

  Dims stride, padding, dilation, output_padding;
  bool transposed;
  int64_t groups;
  // Whether it has, or is, a backward pass.
  bool trains;
  ConvolutionFlags flags;
  Dims output_sizes;
  bool channels_last = false;
  // Whether it is routed to a kernel of our own, and within that kernel's limits.
  bool generated = false;
  // Whether eager would have used another layout.
  bool hidden = false;
  at::MemoryFormat visible_format = at::MemoryFormat::Contiguous;
  std::shared_ptr<const ConvPlan> plan;
};

// The sizes of a 1d convolution's operand with a height of 1 inserted. Any others stay as they are.
Dims lifted_sizes(IntArrayRef sizes);

} // namespace eagerlayout
