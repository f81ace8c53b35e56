// A convolution's arguments, and the plan that Python chose for it.
#pragma once

#include "base/key_map.h"
#include "base/strides.h"
#include "ir/operand.h"
#include "ir/primitive.h"
#include "ops/conv/shape_history.h"

namespace eagerlayout {

// How to run a convolution. Mirrors eagerlayout.ops.conv.plan.ConvPlan.
struct ConvPlan {
  // Whether the convolution runs here at all, rather than as stock eager.
  bool managed;
  bool channels_last;
  // Whether a convolution that needs no gradient stays pending, so that later ops can fold into it.
  bool deferred;
  // Whether an unpadded 1x1 convolution and its gradients run as matmuls, which take less host time.
  bool as_matmul;
  // Whether the convolution and its weight's gradient are rewritten as im2col.h describes.
  bool im2col;
  // Whether a Triton kernel (see triton_conv.h) runs the convolution, and whether one computes the weight's
  // gradient. The library then never adds the bias.
  bool generated, generates_weight_gradient;
  // Zero: always use the Triton kernel. Otherwise the library's kernel is faster. Positive: the Triton kernel
  // serves this many launches of each new size (see shape_history.h). Negative: it serves none.
  int64_t launches_per_size;
  // Whether the Triton kernel wins regardless when its epilogue absorbs a norm.
  bool generates_for_norm;
  // Whether cuDNN's fused call should take a ReLU and a residual.
  bool has_cudnn_epilogue;
  // Whether oneDNN runs it, with prepacked weights.
  bool prepacks;
  // If set, the bias is added, and its gradient summed, by these primitives, which can fuse with other ops.
  const Primitive* add_bias;
  const Primitive* sum_bias;
  std::string label;

  mutable ShapeHistory shape_history = {};
};

// The global flags that a convolution reads, as they were when the program called it.
struct ConvolutionFlags {
  static ConvolutionFlags now();
  bool operator==(const ConvolutionFlags&) const = default;
  int64_t bits() const {
    return benchmark | deterministic << 1 | cudnn << 2 | tf32 << 3 | mkldnn << 4;
  }
  bool benchmark, deterministic, cudnn, tf32, mkldnn;
};

// One convolution's arguments and plan. A 1d convolution is described as a 2d one of height 1. An
// operand with that dimension inserted is called "lifted".
struct ConvolutionCall : std::enable_shared_from_this<ConvolutionCall> {
  // The strides that the backend wants for an operand of this shape.
  Dims layout(IntArrayRef sizes) const {
    return channels_last ? channels_last_strides(sizes) : row_major_strides(sizes);
  }
  // The lifted form of an operand. Other ranks than 3 are returned as they are.
  Operand lift(Operand operand) const;
  // All that a library call depends on, besides its operands.
  Key key() const;
  // Whether to run it as a matrix product now.
  bool is_matmul() const;
  bool is_1d() const {
    return output_sizes.size() == 3;
  }
  bool is_generated_depthwise() const {
    return generated && is_depthwise;
  }

  Dims stride, padding, dilation, output_padding;
  bool transposed;
  int64_t groups;
  // Whether there are several groups, each with one channel in and out.
  bool is_depthwise;
  // Whether the call needs a gradient, or is itself a backward op.
  bool trains;
  ConvolutionFlags flags;
  Dims output_sizes;
  bool channels_last = false;
  // Whether the plan chose a Triton kernel, and the call is within that kernel's limits.
  bool generated = false;
  // Whether eager would have used another layout.
  bool hidden = false;
  at::MemoryFormat visible_format = at::MemoryFormat::Contiguous;
  std::shared_ptr<const ConvPlan> plan;
};

// The sizes of a 1d convolution's operand with a height of 1 inserted. Any others stay as they are.
Dims lifted_sizes(IntArrayRef sizes);

} // namespace eagerlayout
