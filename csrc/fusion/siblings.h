// Candidates for horizontal fusion. A sibling is a pending value that is not demanded yet, but soon will be.
// If it reads what a kernel reads anyway, it joins that kernel, so that a parameter's gradient, for example,
// costs no pass over memory of its own. Needs the Lock.
#pragma once

#include "base/lock.h"
#include "ir/node.h"

namespace eagerlayout {

using Siblings = c10::SmallVector<NodePtr, 4>;

// The part of a LazyStorage that fusion may look at: the node that it keeps alive for the program.
struct ValueHolder {
  bool belongs_to_another_thread() const {
    return owner && owner != this_thread();
  }

  Use node;
  // The thread that may evaluate the node while others are paused: see base/lock.h. Null on a GPU, where any
  // thread may.
  const void* owner;
};

// The holders of waiting sums: see Hints::waits. A holder leaves the list before its node changes.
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
  // The count of recorded ops (`LazyStorages::clock`) when the first holder was added.
  int64_t since = kNever;
};
inline WaitingSums& waiting_sums = immortal<WaitingSums>();

// The node itself if it is a pending reduction, or else one that lies a few ops below it and has as many
// elements. Null if there is none.
Node* reduction_under(Node& node);

// Adds `candidate` to `siblings` if there is room, and it loops over as many elements as `root` does.
void offer(Siblings& siblings, const NodePtr& candidate, Node& root);

// The waiting sums that might join the kernel for `root`.
Siblings waiting_siblings(Node& root);

} // namespace eagerlayout
