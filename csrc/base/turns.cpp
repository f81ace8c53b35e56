#include "base/turns.h"

#include <torch/csrc/autograd/graph_task.h>

#include <thread>

#include "base/lock.h"

namespace eagerlayout {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// These are estimates that no sweep has tuned; `python -m bench.threads` would show better ones.
//
// Only a thread that issues this many ops in this time takes turns. One that prefetches batches never waits.
constexpr int kBusyOps = 64;
constexpr auto kBusyTime = 20ms;
// Python's own switch interval.
constexpr auto kLongestWait = 5ms;
// A thread that issues no op for this long loses its turn.
constexpr auto kIdleTime = 200us;

struct Pace {
  int ops = 0;
  Clock::time_point since = {};
  bool is_busy = false;
};
constinit thread_local Pace pace;

std::atomic<const void*> whose_turn = nullptr;
// Changes with each op of a thread that has the turn.
std::atomic<uint64_t> progress = 0;

void note_progress() {
  progress.store(progress.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
}

bool take_from(const void* thread) {
  note_progress();
  return whose_turn.compare_exchange_strong(thread, this_thread());
}

void wait_for_turn() {
  for (const auto deadline = Clock::now() + kLongestWait; Clock::now() < deadline;) {
    const uint64_t before = progress;
    std::this_thread::sleep_for(kIdleTime);
    if (const void* other = whose_turn; (!other || progress == before) && take_from(other)) {
      return;
    }
  }
  whose_turn = this_thread();
}

} // namespace

bool take_turn() {
  if (++pace.ops == kBusyOps) {
    const auto now = Clock::now();
    pace = {.since = now, .is_busy = now - pace.since < kBusyTime};
  }
  // A backward pass runs without the GIL, and often on another thread than its forward pass.
  if (!pace.is_busy || torch::autograd::get_current_graph_task_id() >= 0) {
    return false;
  }
  const void* const other = whose_turn;
  const bool waits = other != this_thread() && !Lock::held() && (other || !take_from(nullptr));
  if (waits) {
    wait_without_gil(wait_for_turn);
  }
  note_progress();
  return waits;
}

void end_turn() {
  if (const void* own = this_thread(); whose_turn == own) {
    whose_turn.compare_exchange_strong(own, nullptr);
  }
}

} // namespace eagerlayout
