#include "ir/loans.h"

#include "base/state.h"
#include "device/queue.h"
#include "device/streams.h"

namespace eagerlayout {
namespace {

struct Due {
  BorrowedStorage* borrowed;
  Queue* queue;
  // The loan's last ticket when it was listed.
  Ticket ticket;
};

// One for each loan, oldest first.
using DueList = std::deque<Due>;

// The loan must be off the list.
void give_back(BorrowedStorage& borrowed) {
  const c10::Storage storage = std::exchange(borrowed.loan, {});
  disarm_if_unused(borrowed, storage);
}

} // namespace

void lend(BorrowedStorage& borrowed, Queue& queue, bool is_written) {
  borrowed.last_use = queue.next_ticket();
  if (is_written) {
    queue.last_plain_write = borrowed.last_write = borrowed.last_use;
  }
  if (!borrowed.loan) {
    borrowed.loan = borrowed.storage.lock();
    immortal<DueList>().push_back({&borrowed, &queue, borrowed.last_use});
  }
}

void end_loan(BorrowedStorage& borrowed) {
  if (!borrowed.loan) {
    return;
  }
  const c10::Device device = borrowed.loan.device();
  Queue::of(device).wait_for(borrowed.last_use, "a queued command's input is about to change");
  order_after_deferred_work(device);
  DueList& list = immortal<DueList>();
  list.erase(std::ranges::find(list, &borrowed, &Due::borrowed));
  give_back(borrowed);
}

void end_finished_loans() {
  DueList& list = immortal<DueList>();
  while (!list.empty() && list.front().queue->has_issued(list.front().ticket)) {
    const auto [borrowed, queue, ticket] = list.front();
    list.pop_front();
    if (queue->has_issued(borrowed->last_use)) {
      give_back(*borrowed);
    } else {
      list.push_back({borrowed, queue, borrowed->last_use});
    }
  }
}

void drain_queues(const char* reason) {
  if (!thread_state.is_launch_thread) {
    const Lock lock;
    Queue::drain_all(reason);
    end_finished_loans();
  }
}

} // namespace eagerlayout
