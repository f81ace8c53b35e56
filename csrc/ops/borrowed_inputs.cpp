#include "ops/borrowed_inputs.h"

#include "base/report.h"
#include "base/state.h"
#include "eval/evaluate.h"
#include "eval/writes.h"
#include "ir/pending_writes.h"
#include "ir/write_barrier.h"
#include "tensor/lazy_tensor.h"

namespace eagerlayout {
namespace {

// Inputs are copied if they take at most this share of the first result's bytes.
constexpr int64_t kSmallShare = 8;

// Copies all of a norm's vectors in one launch. If this declines, protect_borrowed() copies them with a
// launch for each.
void copy_together(c10::ArrayRef<NodePtr> borrowed, c10::Device device, const Policy& policy) {
  const auto is_alike = [&](const NodePtr& node) {
    return node->device.is_cuda() && node->device == device && node->sizes == borrowed[0]->sizes &&
        is_dense(node->sizes, node->strides);
  };
  if (!policy.compiles(device) || !std::ranges::all_of(borrowed, is_alike)) {
    return;
  }
  c10::SmallVector<Root, 4> copies;
  for (const NodePtr& node : borrowed) {
    if (process.reporting) {
      report("snapshot", why_unprotectable(*node), node->bytes());
    }
    copies.push_back({make_copy(node)});
  }
  evaluate({.roots = copies}, policy);
  for (size_t i = 0; i < copies.size(); ++i) {
    if (borrowed[i]->borrowed) {
      stop_borrowing(*borrowed[i]);
      borrowed[i]->become(*copies[i].node);
    }
  }
}

} // namespace

void settle_borrowed_inputs(c10::ArrayRef<at::Tensor> results, c10::Device device, const Policy& policy) {
  perform_due_writes();
  auto unprotectable = unprotectable_nodes();
  if (unprotectable.empty()) {
    return;
  }
  int64_t bytes = 0;
  for (const NodePtr& node : unprotectable) {
    bytes += node->bytes();
  }
  if (results[0].defined() && kSmallShare * bytes <= static_cast<int64_t>(results[0].nbytes())) {
    return copy_together(unprotectable, device, policy);
  }
  if (process.reporting) {
    report("flush", why_unprotectable(*unprotectable[0]), bytes);
  }
  unprotectable.clear();
  perform_pending_writes();
  for (const at::Tensor& result : results) {
    if (const LazyStorage* lazy = result.defined() ? lazy_storage_of(result) : nullptr) {
      evaluate(lazy->node, std::nullopt, policy);
    }
  }
}

} // namespace eagerlayout
