#include "tensor/memory_pressure.h"

#include "base/limits.h"
#include "device/queue.h"
#include "ir/node.h"
#include "ir/pending_writes.h"
#include "ir/weight_cache.h"
#include "ir/write_barrier.h"
#include "tensor/lazy_tensor.h"
#include "tensor/pending_values.h"

namespace eagerlayout {
namespace {

// The baseline of the bytes that only pending nodes keep alive. A scan starts when they exceed it by the
// allowance. It includes short-lived buffers, so that a run of them sets off only one scan. After `young_ops`
// ops below the baseline, it drops to the minimum seen.
class Baseline {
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

constexpr int64_t kSweepsPerPeak = 32;
constexpr int64_t kBuffersWhileYoung = 4;

struct MemoryPressure {
  Baseline baseline;
  // The most bytes that tensors have held lately. While they hold far less, retained memory sets no new peak.
  int64_t recent_peak = 0;
};
ByDevice<MemoryPressure> pressures;

// The buffers that only pending values keep alive.
struct Retained {
  void add(const Node& node) {
    if (contains(visited, &node)) {
      return;
    }
    visited.push_back(&node);
    if (node.borrowed ? is_abandoned(node) : node.is_buffer() && node.holders == 0) {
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

// A young value gets a looser limit, since it is probably about to be fused. That limit still catches an
// accumulator, which each step replaces and so never grows old.
bool retains_too_much(const LazyStorage& lazy) {
  Retained retained;
  retained.add(*lazy.node);
  return lazy_storages.clock - lazy.bound_at > limits.young_ops
      ? 2 * retained.total > 3 * lazy.node->bytes()
      : retained.total > kBuffersWhileYoung * std::max(retained.largest, lazy.node->bytes());
}

bool write_retains_too_much(const PendingWrite& write) {
  Retained retained;
  retained.add(*write.value);
  return retained.total > kBuffersWhileYoung * std::max(retained.largest, write.value->bytes());
}

} // namespace

void limit_retained_memory(c10::Device device) {
  MemoryPressure& pressure = pressures[device];
  const BufferBytes& bytes = buffer_bytes[device];
  pressure.baseline.observe(bytes.unowned);
  const bool due = lazy_storages.clock % limits.sweep_ops == 0;
  const int64_t owned_bytes = bytes.total - bytes.unowned;
  const bool peak_is_old = lazy_storages.clock % (kSweepsPerPeak * limits.sweep_ops) == 0;
  pressure.recent_peak = peak_is_old ? owned_bytes : std::max(owned_bytes, pressure.recent_peak);
  const int64_t allowance = std::max(limits.retained_bytes, (pressure.recent_peak - owned_bytes) / 2);
  const bool grown = bytes.unowned >= pressure.baseline.level() + allowance;
  if (!due && !grown) {
    return;
  }
  sweep_weight_cache();
  // The periodic sweep falls on a different op in each iteration. Evaluating recent values there would cut
  // the graph at new places and compile new kernels, so it takes only values older than one period.
  const auto is_wanted = [&](const LazyStorage& lazy) {
    return ((grown && lazy.node->device == device) ||
            lazy_storages.clock - lazy.bound_at >= limits.sweep_ops) &&
        retains_too_much(lazy);
  };
  // Ignore errors: the current op has taken effect, and must not fail because of some other value.
  const ErrorsIgnored ignored;
  evaluate_each(find_pending(is_wanted), "it kept larger inputs alive");
  if (grown && std::ranges::any_of(pending_writes.all, write_retains_too_much)) {
    try {
      perform_pending_writes();
    } catch (const c10::Error&) {
      // Whatever needs the write next raises it.
    }
  }
  if (grown) {
    pressure.baseline.accept(bytes.unowned);
  }
}

void reset_recent_peak() {
  Lane::for_each([](const Lane& lane) { pressures[lane.device()].recent_peak = 0; });
}

void sweep(Sweep extent) {
  // The garbage collector calls this on any thread, even one that the Lock's holder is waiting for.
  if (const Lock lock(std::try_to_lock); lock.is_outermost()) {
    extent == Sweep::Thorough ? sweep_borrowed_storages() : sweep_mirrors();
    sweep_weight_cache();
    if (extent == Sweep::Thorough) {
      Queue::free_spare_buffers();
    }
  }
}

} // namespace eagerlayout
