// Computing pending values with ATen, one op at a time. Needs the Lock and QueueScope.
#pragma once

#include "ir/node.h"

namespace eagerlayout {

// Makes a buffer of `node`, with `strides` if given, and of every pending node below but the views.
void compute_with_aten(Node& node, const std::optional<Dims>& strides);

// The node's value, computed on a copy of its graph. Read-only.
at::Tensor evaluate_copy(Node& node);

} // namespace eagerlayout
