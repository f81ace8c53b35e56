// Values that need not be computed yet, but soon will be. One that reads what another kernel reads anyway
// joins that kernel, so that a parameter's gradient costs no pass of its own. Needs the Lock.
#pragma once

#include "base/lock.h"
#include "ir/node.h"

namespace eagerlayout {

using Siblings = c10::SmallVector<NodePtr, 4>;

// What keeps a value alive for the program: the part of a lazy storage that fusion may look at.
struct ValueHolder {
  bool belongs_to_another_thread() const {
    return owner && owner != this_thread();
  }

  Use node;
  // The thread that may evaluate the node while others are paused: see lock.h. Null on a GPU, where any may.
  const void* owner;
};

// The holders of nodes whose `waits` hint is set. A holder leaves the list before its node changes.
struct WaitingSums {
  static constexpr int64_t kNever = std::numeric_limits<int64_t>::max();

  void add(const ValueHolder& holder, int64_t clock) {
    holders.push_back(&holder);
    since = std::min(since, clock);
  }
  void remove(const ValueHolder& holder) {
    std::erase(holders, &holder);
  }
  void clear() {
    holders.clear();
    since = kNever;
  }

  // Oldest first.
  std::vector<const ValueHolder*> holders;
  // The op clock when the first of them was added.
  int64_t since = kNever;
};
inline WaitingSums& waiting_sums = immortal<WaitingSums>();

// The pending reduction that a node is, or that lies a few ops of its own size below it.
Node* reduction_under(Node& node);

// Adds `candidate` if a kernel for `root` would loop over as many elements, and has room.
void offer(Siblings& siblings, const NodePtr& candidate, Node& root);

// The sums that wait for a kernel to join and might suit this one.
Siblings waiting_siblings(Node& root);

} // namespace eagerlayout
