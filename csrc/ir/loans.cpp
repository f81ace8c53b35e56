#include "ir/loans.h"

#include "base/limits.h"
#include "base/state.h"
#include "device/queue.h"
#include "device/read_hook.h"
#include "device/streams.h"
#include "device/write_hook.h"
#include "ir/pending_writes.h"
#include "ir/stream_uses.h"

namespace eagerlayout {
namespace {

struct Due {
  BorrowedStorage* borrowed;
  Queue* queue;
  // The loan's last ticket when it was listed.
  Ticket ticket;
  // The storage's size if it was never lent before, and otherwise zero.
  int64_t new_bytes;
};

struct Loans {
  // One for each loan, oldest first.
  std::deque<Due> due;
  // The sum of their `new_bytes`.
  int64_t new_bytes = 0;
};

std::atomic<bool> any_loans = false;

// The loan must be off the list.
void give_back(const Due& loan) {
  Loans& loans = immortal<Loans>();
  loans.new_bytes -= loan.new_bytes;
  any_loans.store(!loans.due.empty(), std::memory_order_relaxed);
  const c10::Storage storage = std::exchange(loan.borrowed->loan, {});
  unhook_resizes(*storage.unsafeGetStorageImpl());
  disarm_if_unused(*loan.borrowed, storage);
  keep_until_unlocked(storage);
}

} // namespace

void lend(BorrowedStorage& borrowed, Queue& queue, bool is_written) {
  const bool is_new = std::exchange(borrowed.last_use, queue.next_ticket()) == 0;
  Lane& lane = Lane::current(queue.device);
  note_use(borrowed, lane, is_written);
  if (is_written) {
    borrowed.read_hook->written = mark_work(lane);
    borrowed.read_hook->last_write = borrowed.last_write = borrowed.last_use;
  }
  if (!borrowed.loan) {
    borrowed.loan = borrowed.storage.lock();
    hook_resizes(*borrowed.loan.unsafeGetStorageImpl());
    Loans& loans = immortal<Loans>();
    loans.due.push_back(
        {&borrowed, &queue, borrowed.last_use, is_new ? static_cast<int64_t>(borrowed.loan.nbytes()) : 0});
    loans.new_bytes += loans.due.back().new_bytes;
    any_loans.store(true, std::memory_order_relaxed);
  }
}

void end_loan(BorrowedStorage& borrowed) {
  if (!borrowed.loan) {
    return;
  }
  Queue::of(borrowed.loan.device())
      .wait_for(borrowed.last_use, "a queued command's input is about to change");
  std::deque<Due>& due = immortal<Loans>().due;
  const auto found = std::ranges::find(due, &borrowed, &Due::borrowed);
  const Due loan = *found;
  due.erase(found);
  give_back(loan);
}

void end_finished_loans() {
  if (!any_loans.load(std::memory_order_relaxed) || thread_state.is_launch_thread) {
    return;
  }
  const Lock lock;
  std::deque<Due>& due = immortal<Loans>().due;
  while (!due.empty() && due.front().queue->has_issued(due.front().ticket)) {
    Due loan = due.front();
    due.pop_front();
    loan.ticket = loan.borrowed->last_use;
    loan.queue->has_issued(loan.ticket) ? give_back(loan) : due.push_back(loan);
  }
}

void limit_loans() {
  Loans& loans = immortal<Loans>();
  while (loans.new_bytes > limits.lent_bytes) {
    const Due oldest = loans.due.front();
    if (!oldest.queue->try_to_wait_for(oldest.ticket, "queued commands kept much memory alive")) {
      return;
    }
    end_finished_loans();
  }
}

void drain_queues(const char* reason) {
  // No thread may queue a write to a bucket in between.
  std::optional<Lock> lock;
  if (!thread_state.is_launch_thread) {
    process.has_bucket_writes ? void(lock.emplace()) : void();
    perform_pending_writes();
  }
  Queue::drain_all(reason);
  if (lock) {
    process.has_bucket_writes = pending_writes.any();
  }
  end_finished_loans();
}

} // namespace eagerlayout
