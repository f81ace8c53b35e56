// Records pending writes, and performs them: see ir/pending_writes.h. Needs the Lock.
#pragma once

#include "base/policy.h"
#include "ir/node.h"

namespace eagerlayout {

// Whether a write to a plain tensor could stay pending after its op.
bool can_defer_write(const at::Tensor& tensor);

// Makes `value` that of a dense plain tensor. Before the Lock is released, call perform_due_writes().
void defer_write(const at::Tensor& tensor, NodePtr value, const Policy& policy);

// Performs the pending writes if one of them cannot stay pending, or if there are many.
void perform_due_writes();

// Performs them all. `store_live` is as in Demand.
void perform_writes(bool store_live);

} // namespace eagerlayout
