#include "tensor/pending_values.h"

#include "base/report.h"
#include "base/state.h"
#include "eval/evaluate.h"
#include "fusion/demand.h"

namespace eagerlayout {
namespace {

// Whether a flush can skip the node: it is a private buffer, or a view that is no smaller than its private
// buffer.
bool is_settled(Node& node) {
  const std::optional<Location> location = locate(node);
  return location && location->buffer->is_private() && location->buffer->numel <= node.numel;
}

// The values after the first, as siblings for its kernel, since they are to be computed anyway. Small
// pointwise values have too little memory traffic to be worth sharing.
Siblings neighbours_of(c10::ArrayRef<Pending> values) {
  constexpr size_t kNeighbours = 6;
  constexpr int64_t kLargeElements = 1 << 16;
  Siblings siblings;
  Node& root = *values[0].node;
  if (values[0].policy->force || root.numel >= kLargeElements || reduction_under(root)) {
    for (const Pending& other : values.slice(1, std::min(kNeighbours, values.size() - 1))) {
      if (other.policy == values[0].policy) {
        offer(siblings, other.node, root);
      }
    }
  }
  return siblings;
}

} // namespace

std::vector<Pending>
find_pending(c10::function_ref<bool(const LazyStorage&)> wanted, int64_t since, Whose whose) {
  std::vector<Pending> found;
  for (LazyStorage *lazy = lazy_storages.pending, *next; lazy && lazy->bound_at >= since; lazy = next) {
    next = lazy->older;
    if (lazy->node->failed || is_settled(*lazy->node)) {
      lazy->settle();
    } else if ((whose == Whose::AllThreads || !lazy->belongs_to_another_thread()) && wanted(*lazy)) {
      found.push_back(
          {lazy->node, lazy->policy, lazy->node->from_hidden ? std::nullopt : std::optional(lazy->strides)});
    }
  }
  // Waiting sums go last, so that they can join the other values' kernels as siblings.
  std::stable_partition(found.begin(), found.end(), [](const Pending& value) { return !value.node->waits; });
  return found;
}

std::exception_ptr evaluate_each(c10::ArrayRef<Pending> values, std::optional<const char*> flush_reason) {
  std::exception_ptr first_error;
  const auto note_error = [&] { first_error = first_error ? first_error : std::current_exception(); };
  Batch batch;
  for (; !values.empty(); values = values.slice(1)) {
    const Pending& value = values[0];
    if (value.node->failed || value.node->is_batched || is_settled(*value.node)) {
      continue;
    }
    if (process.reporting && flush_reason) {
      report("flush", *flush_reason, value.node->bytes());
    }
    try {
      evaluate(
          {.roots = Root{value.node, flush_reason ? value.strides : std::nullopt},
           .siblings = neighbours_of(values),
           .store_live = flush_reason.has_value()},
          *value.policy,
          batch);
    } catch (const c10::Error&) {
      value.node->failed = true;
      note_error();
    }
  }
  try {
    batch.finish();
  } catch (const c10::Error&) {
    note_error();
  }
  return first_error;
}

} // namespace eagerlayout
