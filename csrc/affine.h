// Finds the ops after a convolution that scale and shift each channel, and folds them into its weights. Needs
// the Lock.
//
// Scaled weights must be rounded again. Each output then has the same error, which no pooling averages out,
// and which an input with a large mean magnifies. In half precision that swamps eager's error, so only
// float32 and float64 weights are scaled. A generated kernel applies the constants after its sums instead.
#pragma once

#include "constants.h"

namespace eagerlayout {

// A pointwise op after a convolution.
struct Link {
  Node* node;
  // Which of the node's inputs is the convolution's side.
  size_t operand;
};
// Last op first.
using Links = c10::SmallVector<Link, 8>;

// A convolution, and the ops after it that scale and shift each channel.
struct Chain {
  Node* convolution;
  Links links;
};

// Whether `operand`, broadcast to `output`, is the same for every sample and position.
bool varies_only_by_channel(const Node& operand, const Node& output);

// Whether the link scales or shifts each channel.
bool is_affine(const Link& link);

// Everything between `top` and the convolution must have no other reader, or it would run twice.
std::optional<Chain> find_chain(Node& top);

// The weight, with `strides`, and the bias that do the whole chain's work. None if they are not worth making,
// or could change a result that eager computes exactly. `pass` is as for reuse_constant().
std::optional<Constant>
folded_weights(const Chain& chain, IntArrayRef strides, Pass& pass, const Policy& policy);

} // namespace eagerlayout
