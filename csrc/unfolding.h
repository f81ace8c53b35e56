// Tensor cores take channels in eights, so cuDNN wastes most of its work on an image's three. Laying each
// window's row along the channels fills them. Needs the Lock.
#pragma once

#include "node.h"
#include "route.h"

namespace eagerlayout {

// A 2d convolution with the same result, whose kernel is one wide.
struct Unfolded {
  Unfolded(const ConvolutionCall& original, NodePtr image, NodePtr kernel);

  ConvolutionCall call;
  NodePtr input, weight;
};

} // namespace eagerlayout
