// Queues a GPU's dropout, which takes no generator, through the twin that does. Needs the Lock.
#pragma once

#include "eval/library_call.h"

namespace eagerlayout {

// The results of `native_dropout` in training, for a probability strictly between 0 and 1. Returns nothing if
// the calling thread must run the op.
std::optional<CallResults> queue_dropout(const Operand& input, double probability, const Policy& policy);

} // namespace eagerlayout
