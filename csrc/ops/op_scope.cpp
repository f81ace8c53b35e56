#include "ops/op_scope.h"

#include "base/turns.h"
#include "device/write_hook.h"
#include "eval/evaluate.h"
#include "ir/loans.h"
#include "ir/pending_writes.h"
#include "ir/write_barrier.h"
#include "tensor/lazy_tensor.h"
#include "tensor/memory_pressure.h"
#include "tensor/operands.h"
#include "tensor/waiting_sums.h"

namespace eagerlayout {

// Each check reads a cache line that the launch thread keeps writing.
constexpr int64_t kOpsPerLoanCheck = 8;

OpScope::OpScope(const Call& call, const Rule& rule, Lowers lowers)
    : call_(call), rule_(rule), lowers_(lowers) {
  const bool has_waited = (call.device.is_cuda() || process.queues_on_cpu) && take_turn(call.op);
  lock_.emplace();
  if (has_waited && process.reporting) {
    report("wait", "another thread was issuing ops", 0);
  }
  claim_arguments();
  if (lowers == Lowers::No && rule.kind != Rule::Kind::Foreach && pending_writes.are_urgent_on(call.device)) {
    perform_pending_writes();
  }
}

void OpScope::claim_arguments() {
  const auto is_shared = [&](const at::Tensor* tensor) {
    if (!tensor->is_cpu()) {
      return false;
    }
    const c10::Storage& storage = tensor->unsafeGetTensorImpl()->unsafe_storage();
    return has_lazy_storage(*tensor)
        ? is_another_threads(*tensor)
        : rule_.written != 0 && storage && may_be_armed(*storage.unsafeGetStorageImpl());
  };
  bool may_defer_write = false;
  for (size_t index = 0; lowers_ == Lowers::Yes && call_.device.is_cpu() && rule_.written >> index != 0;
       ++index) {
    if (has_bit(rule_.written, index)) {
      for_each_tensor(call_.argument(index), [&](const at::Tensor& tensor) {
        may_defer_write |= is_assigned_as_plain(tensor);
      });
    }
  }
  if (!may_defer_write && std::ranges::none_of(call_.tensors, is_shared)) {
    lock_->allow_pauses();
    return;
  }
  lock_->make_exclusive();
  for (const at::Tensor* tensor : call_.tensors) {
    if (LazyStorage* lazy = lazy_storage_of(*tensor); lazy && lazy->belongs_to_another_thread()) {
      evaluate(lazy->node, std::nullopt, *lazy->policy);
      lazy->owner = this_thread();
    }
  }
}

void OpScope::unlock() {
  protect_borrowed();
  lock_.reset();
}

void OpScope::run_now() {
  if (!std::exchange(runs_now_, true)) {
    settle_waiting_sums();
  }
}

void OpScope::commit() {
  // This comes first, since the calls below may pause the Lock and let another thread write.
  protect_borrowed();
  if (lazy_storages.clock % kOpsPerLoanCheck == 0) {
    end_finished_loans();
  }
  limit_loans();
  expire_waiting_sums();
  ++lazy_storages.clock;
  limit_retained_memory(call_.device);
  lock_.reset();
}

void OpScope::commit(std::span<at::Tensor> results) {
  commit();
  call_.finish(results);
}

} // namespace eagerlayout
