#include "fusion/graph_key.h"

#include "base/tensors.h"
#include "device/kernel.h"
#include "fusion/kernel_graph.h"

namespace eagerlayout {
namespace {

constexpr size_t kMaxDescribedNodes = 512;
// Use counts are clamped to this. It is more than a kernel has instructions, so larger counts plan alike.
constexpr uint64_t kManyUsers = 1023;

int64_t misalignment(const void* memory, int64_t offset_bytes) {
  return (reinterpret_cast<uintptr_t>(memory) + offset_bytes) % kVectorBytes;
}

} // namespace

GraphKey::GraphKey(const Demand& demand, const Policy& policy) : identity_(begin_walk()) {
  const c10::Device device = demand.roots[0].node->device;
  const auto backend = static_cast<int64_t>(policy.backend(device));
  add_each(
      {device.is_cuda(),
       device.index(),
       backend,
       demand.store_live + 2 * demand.are_pending_writes,
       std::ssize(demand.roots)});
  for (const Root& root : demand.roots) {
    add_each({number_of(*root.node), root.destination ? 2 : root.strides ? 1 : 0});
    if (root.destination) {
      add_each({root.destination->misalignment(kVectorBytes), std::ssize(root.destination->strides)});
      add_each(root.destination->strides);
      add(static_cast<bool>(root.index));
      if (root.index) {
        add_each({number_of(*root.index), root.dim, root.destination->sizes[root.dim]});
      }
    } else if (root.strides) {
      add(root.strides->size());
      add_each(*root.strides);
    }
  }
  add(demand.siblings.size());
  for (const NodePtr& sibling : demand.siblings) {
    add(number_of(*sibling));
  }
  // describe() numbers a node's inputs, so `nodes_` grows during this loop.
  for (size_t next = 0; next < nodes_.size(); ++next) {
    if (next == kMaxDescribedNodes) {
      return;
    }
    describe(*nodes_[next], demand);
  }
  key.resize((digits_.size_in_bytes() + sizeof(int64_t) - 1) / sizeof(int64_t));
  std::memcpy(key.data(), digits_.data(), digits_.size_in_bytes());
}

int GraphKey::number_of(Node& node) {
  if (std::exchange(node.numbered_in, identity_) != identity_) {
    node.number = nodes_.size();
    nodes_.push_back(&node);
    // A backward pass finds its nodes cold, and describe() reads most of each.
    for (size_t offset = 0; offset < sizeof(Node); offset += Arena::kLineBytes) {
      __builtin_prefetch(reinterpret_cast<const char*>(&node) + offset);
    }
  }
  return node.number;
}

void GraphKey::describe(Node& node, const Demand& demand) {
  uint64_t fields = 0;
  const auto pack = [&](uint64_t field, int bits) { fields = fields << bits | field; };
  pack(node.sizes.size(), 4);
  pack(static_cast<uint64_t>(node.dtype), 8);
  pack(node.from_hidden, 1);
  pack(contains(demand.read_again, &node), 1);
  if (node.is_buffer()) {
    pack(misalignment(node.storage.data(), node.offset * c10::elementSize(node.dtype)), 5);
  } else {
    pack(contains(demand.arguments, &node), 1);
    pack(demand.store_live && node.holders > 0, 1);
    static_assert(kFreeExpansions < 1 << 3);
    pack(std::min(node.times_computed, kFreeExpansions), 3);
    pack(std::min<uint64_t>(node.uses, kManyUsers), 10);
  }
  pack(static_cast<uint64_t>(node.kind), 4);
  add(fields);
  add_each(node.sizes);
  if (node.is_buffer()) {
    return add_each(node.strides);
  }
  add(node.inputs.size() << kMaxRank | node.dims);
  if (node.kind == Node::Kind::View) {
    add_each({node.offset, std::ssize(node.base_strides)});
    add_each(node.strides);
    add_each(node.base_strides);
  } else if (node.kind == Node::Kind::Pointwise || node.kind == Node::Kind::Reduction) {
    add(node.primitive->id);
  }
  for (const NodePtr& input : node.inputs) {
    add(number_of(*input));
  }
}

} // namespace eagerlayout
