// DDP's reducer asks for a gradient's storage only to see whether it is the bucket's, and then writes the
// gradient there by an op. So that `storage()` call need not materialise, and a pending gradient is computed
// straight into the bucket.
#pragma once

#include "base/common.h"

namespace eagerlayout {

// Whether the reducer is the caller of `storage()` on this tensor.
bool is_asked_by_reducer(const c10::TensorImpl& tensor);

} // namespace eagerlayout
