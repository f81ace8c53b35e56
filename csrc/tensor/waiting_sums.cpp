#include "tensor/waiting_sums.h"

#include <torch/csrc/autograd/engine.h>

#include "base/limits.h"
#include "device/queue.h"
#include "fusion/siblings.h"
#include "tensor/lazy_tensor.h"
#include "tensor/pending_values.h"

namespace eagerlayout {
namespace {

// This is how waiting sums normally end, so it is not reported as a flush.
void end_waiting(c10::function_ref<bool(const LazyStorage&)> wanted, int64_t ops_earlier) {
  if (waiting_sums.since != WaitingSums::kNever) {
    const ErrorsIgnored ignored;
    evaluate_each(find_pending(wanted, waiting_sums.since - ops_earlier), std::nullopt);
    waiting_sums.clear();
  }
}

// Runs when a backward pass ends. There may be no further op, and what is still pending is a gradient that
// the program asked for.
void settle_after_backward() {
  Lock lock;
  const auto is_wanted = [](const LazyStorage& lazy) {
    return lazy.node->waits || !waiting_siblings(*lazy.node).empty();
  };
  end_waiting(is_wanted, limits.young_ops);
}

void wait_for_end_of_backward() {
  static int last_pass = -1;
  if (const int pass = torch::autograd::get_current_graph_task_id();
      pass >= 0 && std::exchange(last_pass, pass) != pass) {
    torch::autograd::Engine::get_default_engine().queue_callback(settle_after_backward);
  }
}

} // namespace

void settle_waiting_sums() {
  end_waiting([](const LazyStorage& lazy) { return lazy.node->waits; }, 0);
}

void expire_waiting_sums() {
  if (lazy_storages.clock - limits.waiting_ops >= waiting_sums.since) {
    settle_waiting_sums();
  } else if (waiting_sums.since != WaitingSums::kNever) {
    wait_for_end_of_backward();
  }
}

} // namespace eagerlayout
