// Tells explain() of each op that ran its own kernel. eagerlayout/ops/unfused.py sorts them.
#pragma once

#include "base/policy.h"
#include "base/state.h"
#include "ops/call.h"

namespace eagerlayout {

// The size of the tensors among `values`. Counts an element that is broadcast once, and passes no barrier.
int64_t bytes_among(c10::ArrayRef<const c10::IValue> values);

void run_and_report(const Call& call, const Policy& policy, c10::function_ref<void()> run);

// Calls `run`, which runs the op, and then reports the op if `call.why_unfused` has been set.
template <class Run>
void run_reporting_unfused(const Call& call, const Policy& policy, Run run) {
  C10_UNLIKELY(process.reporting) ? run_and_report(call, policy, run) : run();
}

} // namespace eagerlayout
