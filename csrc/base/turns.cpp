#include "base/turns.h"

#include <torch/csrc/autograd/graph_task.h>

#include "base/lock.h"

namespace eagerlayout {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// Only a thread that issues this many ops in this time takes turns. One that prefetches batches never waits.
// Both are estimates.
constexpr int kBusyOps = 64;
constexpr auto kBusyTime = 20ms;
// Longer than most forward passes. Threads share autocast's cache of cast weights. One that cut into
// another's pass would be given weights that were cast on the other's stream, and would have to wait for
// each.
constexpr auto kLongestTurn = 20ms;
// A thread that issues no op for this long loses its turn. Threads that serve resnet50 do as well with any
// value from 0.2 to 2 ms.
constexpr auto kIdleTime = 500us;

// Whether a thread is busy, judged by stretches of kBusyOps ops. One slow stretch, such as one with a wait
// for a turn, does not change that.
class Pace {
 public:
  // Returns whether the op needs a turn. The first after end() does not: it may be the op that synchronises.
  bool count_op() {
    if (ops_ % kBusyOps == 0) {
      const auto now = Clock::now();
      if (ops_ > 0) {
        note_stretch(now - since_ < kBusyTime);
      }
      since_ = now;
    }
    return ++ops_ > 1 && slow_stretches_ < 2;
  }

  // A thread that synchronises every few ops is not busy, or it would wait a whole turn for each few.
  void end() {
    if (ops_ > 0 && ops_ < kBusyOps) {
      note_stretch(/*is_fast=*/false);
    }
    ops_ = 0;
  }

 private:
  void note_stretch(bool is_fast) {
    slow_stretches_ = is_fast ? 0 : std::min(slow_stretches_ + 1, 2);
  }

  int64_t ops_ = 0;
  int slow_stretches_ = 2;
  Clock::time_point since_ = {};
};
constinit thread_local Pace pace;

std::atomic<const void*> whose_turn = nullptr;
// Changes with each op of a thread that has the turn.
std::atomic<uint64_t> progress = 0;

// The waiting threads. Only the first watches the thread whose turn it is.
struct Line {
  std::mutex mutex;
  std::condition_variable moved;
  // Written under the mutex. A thread draws the ticket `joined`, and is first when `served` reaches it.
  std::atomic<uint64_t> joined = 0, served = 0;

  bool is_empty() const {
    return served == joined;
  }
};

void note_progress() {
  progress.store(progress.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
}

void wait_for_turn() {
  Line& line = immortal<Line>();
  std::unique_lock lock(line.mutex);
  const uint64_t ticket = line.joined++;
  line.moved.wait(lock, [&] { return line.served == ticket; });
  for (const auto deadline = Clock::now() + kLongestTurn; Clock::now() < deadline;) {
    const uint64_t before = progress;
    if (line.moved.wait_for(lock, kIdleTime, [] { return !whose_turn; }) || progress == before) {
      break;
    }
  }
  whose_turn = this_thread();
  ++line.served;
  line.moved.notify_all();
}

// Autocast casts a weight with `_to_copy`, under a lock that all threads share. A wait there would stop the
// thread whose turn it is.
bool may_wait_in(const c10::OperatorHandle& op) {
  return !Lock::held() && op.schema().name() != "aten::_to_copy";
}

} // namespace

bool take_turn(const c10::OperatorHandle& op) {
  // A backward pass runs without the GIL, and often on another thread than its forward pass.
  if (!pace.count_op() || torch::autograd::get_current_graph_task_id() >= 0) {
    return false;
  }
  const void* other = whose_turn;
  const bool has_turn = other == this_thread() ||
      (!other && immortal<Line>().is_empty() && whose_turn.compare_exchange_strong(other, this_thread()));
  if (!has_turn) {
    if (!may_wait_in(op)) {
      return false;
    }
    wait_without_gil(wait_for_turn);
  }
  note_progress();
  return !has_turn;
}

void end_turn() {
  pace.end();
  const void* own = this_thread();
  if (whose_turn != own || in_forked_child()) {
    return;
  }
  Line& line = immortal<Line>();
  const std::lock_guard lock(line.mutex);
  whose_turn.compare_exchange_strong(own, nullptr);
  line.moved.notify_all();
}

} // namespace eagerlayout
