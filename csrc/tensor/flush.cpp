#include "tensor/flush.h"

#include "device/streams.h"
#include "eval/writes.h"
#include "ir/loans.h"
#include "ir/pending_writes.h"
#include "tensor/memory_pressure.h"

namespace eagerlayout {

bool is_own_lane(const Lane& lane) {
  return lane.is_default() || lane.thread == this_thread() || is_current(lane);
}

void flush(const char* reason, Lanes lanes, Whose whose) {
  const Lock lock;
  whose == Whose::AllThreads ? lock.make_exclusive() : lock.allow_pauses();
  reset_recent_peak();
  if (pending_writes.any()) {
    perform_writes(/*store_live=*/true);
  }
  std::exception_ptr error;
  if (lazy_storages.pending) {
    bool is_partial = false;
    const auto is_wanted = [&](const LazyStorage& lazy) {
      const bool wanted = lanes(lazy.node->lane);
      is_partial |= !wanted;
      return wanted;
    };
    error = evaluate_each(find_pending(is_wanted, 0, whose), reason);
    if (!is_partial) {
      waiting_sums.clear();
    }
  }
  drain_queues(reason);
  if (error) {
    std::rethrow_exception(error);
  }
}

void materialise_all(const char* reason, Lanes lanes) {
  const Lock lock;
  lock.make_exclusive();
  if (pending_writes.any()) {
    perform_writes(/*store_live=*/true);
  }
  std::vector<const LazyStorage*> pending;
  for (const LazyStorage* lazy = lazy_storages.pending; lazy; lazy = lazy->older) {
    if (lanes(lazy->node->lane)) {
      pending.push_back(lazy);
    }
  }
  store_together(pending);
  make_each_plain(lanes, [&](LazyStorage& lazy) { lazy.materialise(reason); });
  drain_queues(reason);
}

void abandon_values(Lanes lanes) {
  for (size_t index = 0; index < pending_writes.all.size(); ++index) {
    if (const PendingWrite& write = pending_writes.all[index]; lanes(write.value->lane)) {
      end_write(*write.destination.borrowed);
    }
  }
  forget_finished_writes();
  make_each_plain(lanes, [](LazyStorage& lazy) { lazy.abandon(); });
}

} // namespace eagerlayout
