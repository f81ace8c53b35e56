#include "fusion/siblings.h"

#include <ranges>

namespace eagerlayout {
namespace {

constexpr size_t kMaxSiblings = 4;
// Deep enough to get from an accumulated gradient, through a cast and a reshape, to its sum.
constexpr int kLevelsToSum = 4;

Node* find_reduction(Node& node, int levels) {
  if (node.kind == Node::Kind::Reduction) {
    return &node;
  }
  for (const NodePtr& input : node.inputs) {
    if (Node* found =
            levels > 0 && input->numel == node.numel ? find_reduction(*input, levels - 1) : nullptr) {
      return found;
    }
  }
  return nullptr;
}

int64_t elements_visited(Node& node) {
  const Node* reduction = reduction_under(node);
  return reduction ? reduction->inputs[0]->numel : node.numel;
}

} // namespace

Node* reduction_under(Node& node) {
  return find_reduction(node, kLevelsToSum);
}

void offer(Siblings& siblings, const NodePtr& candidate, Node& root) {
  if (siblings.size() < kMaxSiblings && candidate.get() != &root && &candidate->lane == &root.lane &&
      !candidate->awaits_extern && !candidate->failed && !candidate->is_batched && !locate(*candidate) &&
      elements_visited(*candidate) == elements_visited(root) && !contains(siblings, candidate)) {
    siblings.push_back(candidate);
  }
}

Siblings waiting_siblings(Node& root) {
  Siblings siblings;
  for (const ValueHolder* holder : std::views::reverse(waiting_sums.holders)) {
    if (holder->node->waits && !holder->belongs_to_another_thread()) {
      offer(siblings, holder->node, root);
    }
  }
  return siblings;
}

} // namespace eagerlayout
