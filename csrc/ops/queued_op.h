// Queues one of ATen's ops, boxed, for the launch thread. Needs the Lock.
#pragma once

#include "eval/library_call.h"
#include "ops/call.h"
#include "ops/rule.h"

namespace eagerlayout {

// Whether the op and its arguments allow it. If not, the calling thread runs the op.
bool may_queue_op(const Call& call, const Rule& rule);

// `operands` has one entry for each of `call.tensors`, which is not set for a host scalar. Returns nothing,
// with no effect, if the calling thread must run the op after all. An in-place op has no results.
std::optional<CallResults> queue_op(const Call& call, const Rule& rule, c10::ArrayRef<Operand> operands);

} // namespace eagerlayout
