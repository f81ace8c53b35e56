#include "torch_headers.h"

#include <torch/csrc/autograd/engine.h>

#include "buffers.h"
#include "cell.h"
#include "companions.h"
#include "constants.h"
#include "flush.h"
#include "force.h"
#include "policy.h"
#include "watch.h"

namespace eagerlayout {
namespace {

struct Pending {
  NodePtr node;
  const Policy* policy;
};

// The most that cells have held lately. Well below it, pinning raises no peak.
int64_t peak_owned_bytes = 0;
constexpr int64_t kSweepsPerPeak = 32;

// The level of unowned bytes above which growth counts. It includes short-lived buffers, so that a run of
// them sets off one scan and no more. If it is not reached for longer than they live, it sinks to the least
// since.
class AcceptedBytes {
 public:
  int64_t level() const {
    return level_;
  }
  void accept(int64_t bytes) {
    level_ = least_ = bytes;
    ops_below_ = 0;
  }
  void observe(int64_t bytes) {
    least_ = std::min(least_, bytes);
    if (bytes >= level_) {
      accept(level_);
    } else if (++ops_below_ == limits.young_ops) {
      accept(least_);
    }
  }

 private:
  int64_t level_ = 0, least_ = 0, ops_below_ = 0;
};

// A view that is all of a private buffer is as good as stored.
bool is_settled(Node& node) {
  const std::optional<Location> location = locate(node);
  return location && location->buffer->is_private() && location->buffer->numel <= node.numel;
}

// With an exclusive Lock, `whose` may be all threads'.
template <class Predicate>
std::vector<Pending> find_pending(Predicate wanted, int64_t since = 0, Whose whose = Whose::ThisThreads) {
  std::vector<Pending> found;
  for (Cell *cell = cells.pending, *next; cell && cell->bound_at >= since; cell = next) {
    next = cell->older;
    if (cell->node->failed || is_settled(*cell->node)) {
      cell->settle();
    } else if ((whose == Whose::AllThreads || !cell->belongs_to_another_thread()) && wanted(*cell)) {
      found.push_back({cell->node, cell->policy});
    }
  }
  // So that they get to join the others' kernels.
  std::stable_partition(found.begin(), found.end(), [](const Pending& value) { return !value.node->waits; });
  return found;
}

// The next few values, which are to be computed anyway. Small ones have too little traffic to share.
Companions neighbours_of(c10::ArrayRef<Pending> values) {
  constexpr size_t kNeighbours = 6;
  constexpr int64_t kLargeElements = 1 << 16;
  Companions companions;
  Node& root = *values[0].node;
  if (values[0].policy->force || root.numel >= kLargeElements || reduction_under(root)) {
    for (const Pending& other : values.slice(1, std::min(kNeighbours, values.size() - 1))) {
      if (other.policy == values[0].policy) {
        offer(companions, other.node, root);
      }
    }
  }
  return companions;
}

// Newest first, so that one kernel stores a value and the live values that it came from. A value that fails,
// for want of memory say, stays pending for whatever reads it and is not tried here again. Returns the first
// error.
std::exception_ptr force_each(c10::ArrayRef<Pending> values, std::optional<const char*> flush_reason) {
  std::exception_ptr first_error;
  for (; !values.empty(); values = values.slice(1)) {
    const Pending& value = values[0];
    if (value.node->failed || is_settled(*value.node)) {
      continue;
    }
    if (reporting && flush_reason) {
      report("flush", *flush_reason, value.node->bytes());
    }
    try {
      force(
          {.roots = Root{value.node},
           .companions = neighbours_of(values),
           .store_live = flush_reason.has_value()},
          *value.policy);
    } catch (const c10::Error&) {
      value.node->failed = true;
      first_error = first_error ? first_error : std::current_exception();
    }
  }
  return first_error;
}

// The buffers that only pending values keep alive.
struct Pinned {
  void add(const Node& node) {
    if (contains(visited, &node)) {
      return;
    }
    visited.push_back(&node);
    if (node.watch ? is_abandoned(node) : node.is_buffer() && node.cells == 0) {
      total += node.storage.nbytes();
      largest = std::max<int64_t>(largest, node.storage.nbytes());
    }
    for (const NodePtr& input : node.inputs) {
      add(*input);
    }
  }

  c10::SmallVector<const Node*, 32> visited;
  int64_t total = 0, largest = 0;
};

// A young value is about to be fused, unless it is an accumulator that each step makes anew.
bool pins_too_much(const Cell& cell) {
  constexpr int64_t kBuffersWhileYoung = 4;
  Pinned pinned;
  pinned.add(*cell.node);
  return cells.clock - cell.bound_at > limits.young_ops
      ? 2 * pinned.total > 3 * cell.node->bytes()
      : pinned.total > kBuffersWhileYoung * std::max(pinned.largest, cell.node->bytes());
}

// For waiting sums this is their ordinary end, and no flush.
template <class Predicate>
void end_waiting(Predicate wanted, int64_t ops_earlier) {
  if (cells.waiting_since != Cells::kNever) {
    force_each(find_pending(wanted, cells.waiting_since - ops_earlier), std::nullopt);
    cells.waiting_since = Cells::kNever;
  }
}

// No op may follow, and what is still pending then is a gradient that the program asked for.
void settle_after_backward() {
  Lock lock;
  const auto is_wanted = [](const Cell& cell) {
    return cell.node->waits || !waiting_companions(*cell.node).empty();
  };
  end_waiting(is_wanted, limits.young_ops);
}

void watch_for_end_of_backward() {
  static int watched_pass = -1;
  if (const int pass = torch::autograd::get_current_graph_task_id();
      pass >= 0 && std::exchange(watched_pass, pass) != pass) {
    torch::autograd::Engine::get_default_engine().queue_callback(settle_after_backward);
  }
}

} // namespace

void flush(const char* reason, Whose whose) {
  const Lock lock;
  whose == Whose::AllThreads ? lock.make_exclusive() : lock.allow_pauses();
  peak_owned_bytes = 0;
  if (cells.pending) {
    const std::exception_ptr error =
        force_each(find_pending([](const Cell&) { return true; }, 0, whose), reason);
    cells.waiting_since = Cells::kNever;
    if (error) {
      std::rethrow_exception(error);
    }
  }
}

void restore_all(const char* reason) {
  const Lock lock;
  lock.make_exclusive();
  // A cell whose last tensor is being destroyed on another thread is still listed, and waits for the Lock.
  while (Cell* cell = cells.pending ? cells.pending : cells.settled) {
    cell->restore(reason);
  }
}

void settle_waiting_sums() {
  end_waiting([](const Cell& cell) { return cell.node->waits; }, 0);
}

void limit_pinned_memory() {
  if (cells.clock - limits.waiting_ops >= cells.waiting_since) {
    settle_waiting_sums();
  } else if (cells.waiting_since != Cells::kNever) {
    watch_for_end_of_backward();
  }
  static AcceptedBytes accepted;
  accepted.observe(unowned_bytes);
  const bool due = ++cells.clock % limits.sweep_ops == 0;
  const int64_t owned_bytes = buffer_bytes - unowned_bytes;
  const bool peak_is_old = cells.clock % (kSweepsPerPeak * limits.sweep_ops) == 0;
  peak_owned_bytes = peak_is_old ? owned_bytes : std::max(owned_bytes, peak_owned_bytes);
  const int64_t allowance = std::max(limits.pinned_bytes, (peak_owned_bytes - owned_bytes) / 2);
  const bool grown = unowned_bytes >= accepted.level() + allowance;
  if (!due && !grown) {
    return;
  }
  sweep_constants();
  // The clock strikes at another point of each step. Cutting graphs that are still in use there would make
  // every step need kernels of its own, so it takes only what has been left for a whole period.
  const auto is_wanted = [&](const Cell& cell) {
    return (grown || cells.clock - cell.bound_at >= limits.sweep_ops) && pins_too_much(cell);
  };
  // The op that got here has taken effect, so an error about some other value must not fail it.
  force_each(find_pending(is_wanted), "it kept larger inputs alive");
  if (grown) {
    accepted.accept(unowned_bytes);
  }
}

void sweep(Sweep extent) {
  // The garbage collector calls this on any thread, even one that the Lock's holder is waiting for.
  if (const Lock lock(std::try_to_lock); lock.is_outermost()) {
    extent == Sweep::Thorough ? sweep_watches() : sweep_mirrors();
    sweep_constants();
    if (extent == Sweep::Thorough) {
      free_spare_buffers();
    }
  }
}

} // namespace eagerlayout
