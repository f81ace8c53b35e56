#include "torch_headers.h"

#include "cell.h"
#include "constants.h"
#include "flush.h"
#include "force.h"
#include "watch.h"

namespace eagerlayout {
namespace {

struct Pending {
  NodePtr node;
  const Policy* policy;
};

// A view that is all of a private buffer is as good as stored.
bool is_settled(Node& node) {
  const std::optional<Location> location = locate(node);
  return location && location->buffer->is_private() && location->buffer->numel <= node.numel;
}

template <class Predicate>
std::vector<Pending> find_pending(Predicate wanted) {
  std::vector<Pending> found;
  for (const Cell* cell = cells.newest; cell; cell = cell->older) {
    if (!cell->node->is_buffer() && wanted(*cell)) {
      found.push_back({cell->node, cell->policy});
    }
  }
  return found;
}

// Newest first, so that one kernel stores a value and the live values that it came from.
void force_each(const std::vector<Pending>& values, const char* reason) {
  for (const Pending& value : values) {
    if (!is_settled(*value.node)) {
      if (reporting) {
        report("flush", reason, value.node->bytes());
      }
      force({.roots = Root{value.node}, .store_live = true}, *value.policy);
    }
  }
}

int64_t pinned_bytes(const Node& node, c10::SmallVector<const Node*, 32>& visited) {
  if (std::find(visited.begin(), visited.end(), &node) != visited.end()) {
    return 0;
  }
  visited.push_back(&node);
  if (node.watch) {
    return is_abandoned(node) ? node.storage.nbytes() : 0;
  }
  if (node.is_buffer()) {
    return node.cells == 0 ? node.bytes() : 0;
  }
  int64_t bytes = 0;
  for (const NodePtr& input : node.inputs) {
    bytes += pinned_bytes(*input, visited);
  }
  return bytes;
}

} // namespace

void flush(const char* reason) {
  Lock lock;
  if (cells.any_pending) {
    force_each(find_pending([](const Cell&) { return true; }), reason);
    cells.any_pending = false;
  }
}

void restore_all(const char* reason) {
  Lock lock;
  // A cell whose last tensor is being destroyed on another thread is still listed, and waits for the Lock.
  while (cells.newest) {
    cells.newest->restore(reason);
  }
}

void limit_pinned_memory() {
  // What the last scan left. Short-lived buffers count too, so that only growth sets off the next scan early.
  static int64_t accepted_bytes = 0;
  const bool due = ++cells.clock % limits.sweep_ops == 0;
  if (!due && unowned_bytes < accepted_bytes + limits.pinned_bytes) {
    return;
  }
  sweep_constants();
  const auto wasteful = [](const Cell& cell) {
    c10::SmallVector<const Node*, 32> visited;
    return cells.clock - cell.bound_at > limits.young_ops &&
        2 * pinned_bytes(*cell.node, visited) > 3 * cell.node->bytes();
  };
  force_each(find_pending(wasteful), "it kept larger inputs alive");
  accepted_bytes = unowned_bytes;
}

void sweep() {
  if (!Lock::held()) {
    Lock lock;
    sweep_watches();
    sweep_constants();
  }
}

} // namespace eagerlayout
