// im2col along the width, for a convolution with few input channels. Tensor cores take channels in multiples
// of eight, so cuDNN wastes most of its work on an RGB image. Moving each window's row into the channel
// dimension fills them. Needs the Lock.
#pragma once

#include "ir/node.h"
#include "ops/conv/params.h"

namespace eagerlayout {

// An equivalent 2d convolution whose filter has width 1.
struct Im2col {
  Im2col(const ConvolutionCall& original, NodePtr image, NodePtr kernel);

  ConvolutionCall call;
  NodePtr input, weight;
};

} // namespace eagerlayout
