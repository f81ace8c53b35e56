#include "dispatch/bypass.h"

#include <ATen/core/PythonFallbackKernel.h>

#include "base/lock.h"
#include "dispatch/stream_joins.h"
#include "dispatch/unfused.h"
#include "ops/call.h"
#include "ops/fallback.h"

namespace eagerlayout {

bool runtime_is_off() {
  // torch.jit.trace records some ops by what their own kernels call.
  const bool traced = c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer);
  return traced || in_forked_child() || process.suspensions > 0 || Lock::held();
}

const char* why_runtime_is_off() {
  return process.suspensions > 0 ? "a memory pool is in use, or a capture began before the first block"
      : in_forked_child()        ? "the process has forked"
      : Lock::held()             ? "a finalizer ran the op"
                                 : "torch.jit.trace is recording";
}

void run_without_mode(
    const c10::OperatorHandle& op,
    c10::DispatchKeySet keys,
    torch::jit::Stack& stack,
    const char* reason) {
  const Call call(op, keys, stack);
  const Policy& policy = *active_policy();
  InsideOp inside(op);
  if (!runtime_is_off()) {
    join_streams(call);
  }
  escape_arguments(call, reason);
  const at::impl::MaybeSetTLSOnEntryGuard snapshot;
  run_reporting_unfused(call, policy, [&] {
    op.redispatchBoxed(call.any_subclass ? keys : keys.remove(c10::DispatchKey::Python), &stack);
  });
}

} // namespace eagerlayout
