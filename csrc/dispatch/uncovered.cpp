#include "dispatch/uncovered.h"

#include <ATen/record_function.h>
#include <sys/syscall.h>
#include <torch/csrc/autograd/graph_task.h>
#include <unistd.h>

#include <map>

#include "base/calls.h"
#include "base/lock.h"
#include "dispatch/unfused.h"

namespace eagerlayout {
namespace {

// A server may start a thread for each request. Beyond this many totals, threads are not told apart.
constexpr size_t kMaxUncoveredTotals = 4096;

struct UncoveredOps {
  // The op's name and overload, the thread's native id, and whether the op is part of a backward pass.
  using Site = std::tuple<std::string, std::string, int64_t, bool>;
  struct Total {
    int64_t count = 0, bytes = 0;
  };

  std::mutex mutex;
  std::map<Site, Total> totals;
  // Needs the GIL.
  at::CallbackHandle observer = at::INVALID_CALLBACK_HANDLE;
};

// Lives as long as an op that no other op called.
struct OutermostOp final : at::ObserverContext {
  OutermostOp() {
    is_running = true;
  }
  ~OutermostOp() override {
    is_running = false;
  }
  static inline thread_local bool is_running = false;
};

std::unique_ptr<at::ObserverContext> count_if_uncovered(const at::RecordFunction& call) {
  // The runtime's own calls exclude the key: see CleanDispatch.
  if (OutermostOp::is_running || c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::Python)) {
    return nullptr;
  }
  const std::optional<c10::OperatorName> op = call.operator_name();
  if (!op) {
    return nullptr;
  }
  const bool in_backward = torch::autograd::get_current_graph_task_id() >= 0;
  // No block could cover a library's native thread.
  const bool is_programs = in_backward || PyGILState_GetThisThreadState();
  if (is_programs && !active_policy() && !thread_state.current_op && !Lock::held() && !in_forked_child()) {
    const int64_t bytes = bytes_among(call.inputs());
    UncoveredOps& ops = immortal<UncoveredOps>();
    const std::lock_guard<std::mutex> lock(ops.mutex);
    const int64_t thread = ops.totals.size() < kMaxUncoveredTotals ? syscall(SYS_gettid) : 0;
    UncoveredOps::Total& total = ops.totals[{op->name, op->overload_name, thread, in_backward}];
    ++total.count;
    total.bytes += bytes;
  }
  return std::make_unique<OutermostOp>();
}

} // namespace

void watch_uncovered_ops(bool on) {
  at::CallbackHandle& observer = immortal<UncoveredOps>().observer;
  if (on && observer == at::INVALID_CALLBACK_HANDLE) {
    observer = at::addGlobalCallback(
        at::RecordFunctionCallback(&count_if_uncovered)
            .needsInputs(true)
            .scopes({at::RecordScope::FUNCTION}));
  } else if (!on && observer != at::INVALID_CALLBACK_HANDLE) {
    at::removeCallback(std::exchange(observer, at::INVALID_CALLBACK_HANDLE));
  }
}

void report_uncovered_ops() {
  if (in_forked_child()) {
    return;
  }
  UncoveredOps& ops = immortal<UncoveredOps>();
  decltype(ops.totals) totals;
  {
    const std::lock_guard<std::mutex> lock(ops.mutex);
    totals.swap(ops.totals);
  }
  const Lock lock;
  PythonCall python;
  for (const auto& [site, total] : totals) {
    const auto& [name, overload, thread, in_backward] = site;
    host().attr("report_uncovered")(name, overload, thread, in_backward, total.count, total.bytes);
  }
}

} // namespace eagerlayout
