#include "eval/extern_calls.h"

#include "ir/extern_op.h"

namespace eagerlayout {
namespace {

using ChainSoFar = c10::SmallVector<Link, 8>;

// Follows single-use pointwise edges down from `node`, and offers the chain to each extern node that it
// reaches. Returns whether one of them took it.
bool offer_chains(Node& node, ChainSoFar& chain, bool is_root, const Policy& policy) {
  if (node.kind == Node::Kind::Extern) {
    // Hold the op, since the node drops it on being computed.
    const std::shared_ptr<const ExternOp> op = node.extern_op;
    return op->run(node, chain, is_root, policy);
  }
  for (size_t operand = 0; node.kind == Node::Kind::Pointwise && operand < node.inputs.size(); ++operand) {
    if (Node& input = *node.inputs[operand];
        input.awaits_extern && input.uses == 1 && input.sizes == node.sizes) {
      chain.push_back({&node, operand});
      if (offer_chains(input, chain, is_root, policy)) {
        return true;
      }
      chain.pop_back();
    }
  }
  return false;
}

// Works from the top down, so that each extern node is offered its longest chain first.
void run_at_and_below(Node& node, bool is_root, const Policy& policy) {
  if (!node.awaits_extern) {
    return;
  }
  ChainSoFar chain;
  offer_chains(node, chain, is_root, policy);
  // Running one input may compute another, but never this node, which lies above them all.
  for (const Use& input : node.inputs) {
    run_at_and_below(*input, false, policy);
    node.pass = std::max(node.pass, input->pass);
  }
  node.awaits_extern = node.foldable = false;
}

} // namespace

void run_extern_calls(Node& root, const Policy& policy) {
  run_at_and_below(root, true, policy);
}

} // namespace eagerlayout
