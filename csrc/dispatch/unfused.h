// Tells explain() of each op that ran its own kernel. eagerlayout/ops/unfused.py sorts them.
#pragma once

#include "base/policy.h"
#include "base/state.h"
#include "ops/call.h"

namespace eagerlayout {

// The size of the tensors among `values`. Counts an element that is broadcast once, and passes no barrier.
int64_t bytes_among(c10::ArrayRef<const c10::IValue> values);

void run_and_report(const Call& call, const Policy& policy, c10::function_ref<void()> run);

// Runs an op past the interceptor, as a fast path does, and reports it. Our mode must be the only one.
void bypass_and_report(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack);

// Calls `run`, which runs the op, and then reports the op if `call.why_unfused` has been set.
template <class Run>
void run_reporting_unfused(const Call& call, const Policy& policy, Run run) {
  C10_UNLIKELY(process.reporting) ? run_and_report(call, policy, run) : run();
}

} // namespace eagerlayout
