// What must follow an op's lowerings, before the write barrier is armed. Needs an OpScope.
#pragma once

#include "base/policy.h"

namespace eagerlayout {

// Performs the writes that cannot stay pending. Nor may a result or a write stay pending on borrowed memory
// whose writes the barrier cannot see. This computes those, or copies such inputs if they are much smaller.
void settle_borrowed_inputs(c10::ArrayRef<at::Tensor> results, c10::Device device, const Policy& policy);

} // namespace eagerlayout
