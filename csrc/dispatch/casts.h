// Takes autocast's casts out of autograd's graph. The engine converts each gradient to the dtype that the
// next node expects, which is all that a cast's own node does, and running a node costs more than recording
// the conversion.
#pragma once

#include "base/common.h"

namespace eagerlayout {

// Points the node of an op's result past the casts that the op made of its arguments. `first` is the thread's
// next sequence number from before the op.
//
// Autocast's cache keeps the cast of a weight, with its node, for later ops. Their gradients are summed in
// that node as in eager, and the first op's gradient joins them after the conversion.
void absorb_casts(const at::Tensor& result, uint64_t first);

} // namespace eagerlayout
