// A library call, such as a convolution, as a node. Through this interface the IR, fusion and evaluation
// handle such ops without knowing any of them.
#pragma once

#include "base/policy.h"
#include "ir/node.h"

namespace eagerlayout {

// A pointwise op that consumes an extern node, directly or through other links.
struct Link {
  Node* node;
  // Which of the node's inputs leads to the extern node.
  size_t operand;
};
// A chain of such ops, last op first: a candidate epilogue. All have the extern node's shape, and each is the
// only use of the node before it.
using Links = c10::ArrayRef<Link>;

struct ExternOp {
  virtual ~ExternOp() = default;

  // Computes the last op of `chain` with the whole chain fused or folded into the library call, or just
  // `self` if the chain is empty. Returns false, with `self` still pending, if the op cannot absorb the
  // chain. An empty chain is never refused.
  //
  // The last op may stay pending as a pointwise expression of the call's result, such as a bias for the next
  // kernel to add. `is_root` says that no such kernel follows. Needs the Lock and a QueueScope.
  virtual bool run(Node& self, Links chain, bool is_root, const Policy& policy) const = 0;
};

} // namespace eagerlayout
