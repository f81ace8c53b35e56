// Conv-BN folding, for any ops after a convolution that scale and shift each channel: finds them, and folds
// them into the weight and bias. Needs the Lock.
//
// Scaled weights must be rounded again. Each output then has the same error, which no pooling averages out,
// and which an input with a large mean magnifies. In half precision that swamps eager's error, so only
// float32 and float64 weights are scaled. A Triton convolution applies the scales in its epilogue instead.
#pragma once

#include "eval/cached_weights.h"
#include "ir/extern_op.h"
#include "ops/conv/params.h"

namespace eagerlayout {

// A pending convolution, and pointwise ops after it.
struct ConvChain {
  Node& top() const {
    return links.empty() ? *convolution : *links[0].node;
  }

  Node* convolution;
  const ConvolutionCall& call;
  Links links;
};

struct ConvWeights {
  // Lifted. Not set if `prepacked` is.
  Operand weight;
  NodePtr bias;
  std::optional<CachedWeights> prepacked = std::nullopt;
};

// Whether `operand`, broadcast to `output`, is the same for every sample and position.
bool varies_only_by_channel(const Node& operand, const Node& output);

// Whether the link scales or shifts each channel.
bool is_affine(const Link& link);

// Whether every link scales or shifts each channel, in a dtype whose weights may be scaled.
bool can_fold(Links links);

// The folded weight, with `strides`, and bias, which together do the whole chain's work. Empty if they are
// not worth making, or could change a result that eager computes exactly. `pass` is as for
// use_weight_cache().
std::optional<ConvWeights>
folded_weights(const ConvChain& chain, IntArrayRef strides, Pass& pass, const Policy& policy);

} // namespace eagerlayout
