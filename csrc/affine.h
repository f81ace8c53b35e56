// Finds the ops after a convolution that scale and shift each channel, and folds them into its weights. Needs
// the Lock.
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
using Links = c10::SmallVector<Link, 4>;

// A convolution, and the ops after it that scale and shift each channel.
struct Chain {
  Node* convolution;
  Links links;
};

// Everything between `top` and the convolution must have no other reader, or it would run twice.
std::optional<Chain> find_chain(Node& top);

// The weight, with `strides`, and the bias that do the whole chain's work. None if they are not worth
// keeping, or would be too far off.
std::optional<Constant> folded_weights(const Chain& chain, IntArrayRef strides, const Policy& policy);

} // namespace eagerlayout
