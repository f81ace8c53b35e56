// A library call as a node, so that the IR, fusion and evaluation need not know any such op.
#pragma once

#include "base/policy.h"
#include "ir/node.h"

namespace eagerlayout {

// A pointwise op above an extern node.
struct Link {
  Node* node;
  // Which of the node's inputs leads to the extern node.
  size_t operand;
};
// A chain of such ops, last op first. All have the extern node's shape, and each is the only use of the node
// below it.
using Links = c10::ArrayRef<Link>;

struct ExternOp {
  virtual ~ExternOp() = default;

  // Computes the top of `chain`, or `self` if the chain is empty, in a way that absorbs the whole chain.
  // Returns false, with `self` still pending, if the op cannot; an empty chain is never refused.
  //
  // The top node may be left as a pointwise expression of the result, such as a bias for the next kernel to
  // add. `is_root` says that no such kernel follows. Needs the Lock and a QueueScope.
  virtual bool run(Node& self, Links chain, bool is_root, const Policy& policy) const = 0;
};

} // namespace eagerlayout
