// Gradients that are computed straight into DDP's buckets.
//
// DDP's reducer asks for a gradient's storage only to see whether it is the bucket's, so that call need not
// materialise. It then scales the gradient into a view of the bucket. That write may be queued although the
// bucket's other views have no read hook: until the backward pass ends and drains the queue, a GPU's bucket
// is read only by ops.
#pragma once

#include "base/common.h"

namespace eagerlayout {

// Whether the reducer is the caller of `storage()` on this tensor.
bool is_asked_by_reducer(const c10::TensorImpl& tensor);

// Whether the op, which is the first since that call, is the write. With a communication hook the reducer
// copies instead, and that hook could read the bucket in any way.
bool is_bucket_write(const c10::OperatorHandle& op, c10::ArrayRef<const at::Tensor*> tensors);

// Before an op's own kernel gets the tensors as they are. Issues the writes to any bucket among them.
void issue_bucket_writes(c10::ArrayRef<const at::Tensor*> tensors);

} // namespace eagerlayout
