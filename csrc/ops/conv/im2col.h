// im2col along the width, for a convolution with few input channels. Tensor cores take channels in multiples
// of eight, so cuDNN wastes most of its work on an RGB image. Moving each window's row into the channel
// dimension fills them. Needs the Lock.
#pragma once

#include "ir/node.h"
#include "ops/conv/params.h"

namespace eagerlayout {

// An equivalent convolution whose filter has width 1.
struct Im2col {
  Im2col(const ConvolutionCall& original, NodePtr image, NodePtr kernel);

  std::shared_ptr<const ConvolutionCall> call;
  NodePtr input, weight;
};

// The gradient of an original weight with these sizes, from that of Im2col::weight.
NodePtr fold_weight_gradient(NodePtr gradient, IntArrayRef sizes);

} // namespace eagerlayout
