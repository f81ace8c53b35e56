// Runs deferred convolutions, with the constants that follow them folded into their weights.
#pragma once

#include "node.h"

namespace eagerlayout {

struct Policy;

// Leaves no convolution pending at or below `node`. Needs the Lock and OnDefaultStream.
void run_convolutions(Node& node, const Policy& policy);

} // namespace eagerlayout
