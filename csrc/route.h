// Describes a convolution, and finds the layout that Python routes it to.
#pragma once

#include "call.h"
#include "primitive.h"
#include "sizes_met.h"
#include "strides.h"

namespace eagerlayout {

// Mirrors eagerlayout.ops.convolution.Lowering.
struct Route {
  // Whether the convolution runs here at all, rather than as stock eager.
  bool managed;
  bool channels_last;
  // Whether it waits, when it needs no gradient, for constants to fold.
  bool deferred;
  // Whether an unpadded one and its gradients are run as matrix products, which cost the host less.
  bool as_matmul;
  // Whether one that waits is run as unfolding.h describes.
  bool unfolds;
  // Whether it is run by a kernel of our own: see layer.h. The bias is then always left to fusion.
  bool generated, generates_weight_gradient;
  // If not zero, the library's kernel is the faster, and ours serves only as sizes_met.h describes, or if
  // this is negative, never.
  int64_t launches_per_size;
  // Whether ours is the faster all the same where it takes in a norm.
  bool generates_for_norm;
  // What the backend's own epilogue should take.
  bool fuses_relu, fuses_residual, prepacks;
  // Where set, the bias and its gradient are left to fusion.
  const Primitive* add_bias;
  const Primitive* sum_bias;
  std::string label;

  mutable SizesMet sizes_met = {};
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
  std::shared_ptr<const Route> route;
};

// Torch's Python enum lacks some of these names.
const char* backend_name(at::native::ConvBackend backend);

// Reads the arguments from `stride` on, which forward and backward share and which begin at `first`. Null if
// the op should run as stock eager.
std::shared_ptr<const ConvolutionCall> route_convolution(
    const Call& call,
    size_t first,
    const at::Tensor& input,
    const at::Tensor& weight,
    const Policy& policy);

} // namespace eagerlayout
