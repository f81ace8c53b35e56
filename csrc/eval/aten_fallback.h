// The ATen fallback: evaluates pending nodes one op at a time, when no fused kernel is available. Needs the
// Lock and a QueueScope.
#pragma once

#include "ir/node.h"

namespace eagerlayout {

// Turns `node` into a buffer, with `strides` if given. The pending nodes below it become buffers too, except
// for views and constants.
void compute_with_aten(Node& node, const std::optional<Dims>& strides);

// The node's value, computed on a copy of its graph so that the node stays pending. Do not write to the
// result.
at::Tensor evaluate_copy(Node& node);

} // namespace eagerlayout
