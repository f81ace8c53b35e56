// The protocol that every op handler follows, in one place. A handler opens a scope, reads its arguments as
// nodes or tensors, and commits. A handler that declines just lets the scope end.
#pragma once

#include "base/calls.h"
#include "device/queue.h"
#include "eval/library_call.h"
#include "ops/call.h"
#include "ops/rule.h"

namespace eagerlayout {

class OpScope {
 public:
  // Takes the Lock. If a CPU argument is shared with another thread, or may get a pending write, makes the
  // Lock exclusive and takes the argument over; otherwise allows pauses. See base/lock.h. Unless the op is a
  // lowering or a `_foreach_*`, which may continue their chain, performs the device's pending writes.
  enum class Lowers { No, Yes };
  OpScope(const Call& call, const Rule& rule, Lowers lowers = Lowers::No);

  // Declares that the op issues device work now, and so evaluates the waiting sums. Call it after reading the
  // arguments, whose kernels those sums may join.
  void run_now();

  // Queues a library call, or else makes it without the Lock and with clean dispatch keys.
  template <class Function>
  CallResults call_library(OwnCall<Function> own) {
    run_now();
    if (std::optional<CallResults> results = own.queue(call_.device, *rule_.policy)) {
      return std::move(*results);
    }
    const auto tensors = to_tensors(own.operands);
    PreparedCall::Values values = [&] {
      unlock();
      // Even if the call throws, since the handler may hold nodes.
      const auto relock = c10::make_scope_exit([&] { lock_.emplace(); });
      const CleanDispatch dispatch;
      const NoBenchmarksInCapture untimed(call_.device);
      return Queue::of(call_.device).issue(LibraryCall{[&] { return own.function(tensors); }});
    }();
    claim_arguments();
    return to_results(std::move(values));
  }

  // Arms the write barrier on what the op borrowed, counts the op, bounds retained memory, and releases the
  // Lock.
  void commit();
  // The same, and then replaces the call's arguments by `results`, which are moved.
  void commit(std::span<at::Tensor> results);
  void commit(at::Tensor result) {
    commit(std::span(&result, 1));
  }

 private:
  void claim_arguments();
  void unlock();

  const Call& call_;
  const Rule& rule_;
  const Lowers lowers_;
  std::optional<Lock> lock_;
  bool runs_now_ = false;
};

} // namespace eagerlayout
