// Tells whether a weight on the CPU has changed, in one pass over it and with no copy to compare against.
#pragma once

#include "base/common.h"

namespace eagerlayout {

// A hash of `seed` and of all the bytes from the tensor's first element to its last. Needs no Lock.
uint64_t hash_contents(const at::Tensor& tensor, uint64_t seed);

} // namespace eagerlayout
