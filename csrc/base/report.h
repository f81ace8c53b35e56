// What the runtime tells stats(), explain() and the log.
#pragma once

#include "base/common.h"

namespace eagerlayout {

// clang-format off
#define EAGERLAYOUT_COUNTERS(_) \
  _(hidden_convs) _(restores) _(fused_ops) _(launches) _(replays) _(plans_built) _(folds) _(python_calls) \
  _(queued) _(waits)
// clang-format on

struct Counters {
#define EAGERLAYOUT_FIELD(name) std::atomic<int64_t> name;
  EAGERLAYOUT_COUNTERS(EAGERLAYOUT_FIELD)
#undef EAGERLAYOUT_FIELD
};
inline Counters counters;

// Reports one decision to explain() and the log. Call it only while `process.reporting` is set.
void report(const char* kind, const std::string& detail, int64_t bytes);

// A copy of a reason that is never freed. Equal reasons share one.
const char* intern(const std::string& reason);

} // namespace eagerlayout
