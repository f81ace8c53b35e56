// Runs deferred convolutions, with the constants that follow them folded into their weights.
#pragma once

#include "node.h"

namespace eagerlayout {

struct Policy;

// Leaves no convolution pending at or below `node`. Needs the Lock and OnDefaultStream.
void run_convolutions(Node& node, const Policy& policy);

// Whether a convolution below could fold but for a tensor that holds its result, as a local variable does
// until its function returns. Never if that convolution is itself waiting so, which keeps the GPU fed.
bool may_fold_later(const Node& node);

} // namespace eagerlayout
