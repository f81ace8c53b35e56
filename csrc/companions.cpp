#include "torch_headers.h"

#include "cell.h"
#include "companions.h"

namespace eagerlayout {
namespace {

constexpr size_t kMaxCompanions = 4;
// From an accumulated gradient, through a cast and a reshape, to its sum.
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

void offer(Companions& companions, const NodePtr& candidate, Node& root) {
  if (companions.size() < kMaxCompanions && candidate.get() != &root && candidate->device == root.device &&
      !candidate->awaits_convolution && !candidate->failed && !locate(*candidate) &&
      elements_visited(*candidate) == elements_visited(root) && !contains(companions, candidate)) {
    companions.push_back(candidate);
  }
}

Companions waiting_companions(Node& root) {
  Companions companions;
  for (const Cell* cell = cells.pending; cell && cell->bound_at >= cells.waiting_since; cell = cell->older) {
    if (cell->node->waits && !cell->belongs_to_another_thread()) {
      offer(companions, cell->node, root);
    }
  }
  return companions;
}

} // namespace eagerlayout
