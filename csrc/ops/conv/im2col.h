// Tensor cores take channels in eights, so cuDNN wastes most of its work on an image's three. Laying each
// window's row along the channels fills them. Needs the Lock.
#pragma once

#include "ir/node.h"
#include "ops/conv/params.h"

namespace eagerlayout {

// A 2d convolution with the same result, whose kernel is one wide.
struct Im2col {
  Im2col(const ConvolutionCall& original, NodePtr image, NodePtr kernel);

  ConvolutionCall call;
  NodePtr input, weight;
};

} // namespace eagerlayout
