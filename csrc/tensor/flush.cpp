#include "tensor/flush.h"

#include "eval/writes.h"
#include "ir/loans.h"
#include "ir/pending_writes.h"
#include "tensor/memory_pressure.h"

namespace eagerlayout {

void flush(const char* reason, Whose whose) {
  const Lock lock;
  whose == Whose::AllThreads ? lock.make_exclusive() : lock.allow_pauses();
  reset_recent_peak();
  if (pending_writes.any()) {
    perform_writes(/*store_live=*/true);
  }
  std::exception_ptr error;
  if (lazy_storages.pending) {
    error = evaluate_each(find_pending([](const LazyStorage&) { return true; }, 0, whose), reason);
    waiting_sums.clear();
  }
  drain_queues(reason);
  if (error) {
    std::rethrow_exception(error);
  }
}

void materialise_all(const char* reason) {
  const Lock lock;
  lock.make_exclusive();
  // A lazy storage whose last tensor is being destroyed on another thread is still listed, since its
  // destructor waits for the Lock.
  while (LazyStorage* lazy = lazy_storages.pending ? lazy_storages.pending : lazy_storages.settled) {
    lazy->materialise(reason);
  }
  drain_queues(reason);
}

} // namespace eagerlayout
