#include "torch_headers.h"

#include "constants.h"
#include "force.h"
#include "policy.h"
#include "watch.h"

namespace eagerlayout {
namespace {

using Kind = Node::Kind;

constexpr int kMaxNodes = 48;
// A small operand on the CPU is named by its contents, so it matches even if it is made anew for each call.
constexpr int64_t kMaxContentBytes = 32 << 10;
// One weight may serve this many call sites.
constexpr int kMaxEntriesPerWeight = 8;
// After this many entries that were never used, a weight is turned down for exponentially longer each time.
constexpr int kFreeStrikes = 2;
constexpr int kMaxStrikes = 10;

struct Entry {
  Constant constant;
  c10::SmallVector<NodePtr, 8> leaves;
  int64_t bytes;
  mutable bool used = false;
};

struct Constants {
  KeyMap<Entry> entries;
  int64_t bytes = 0;
};

// A borrowed node lives only as long as something reads it, so its history is its storage's.
Backoff& backoff_of(Node& leaf) {
  return leaf.watch ? leaf.watch->backoff : leaf.backoff;
}

template <class Predicate>
void drop_entries(Predicate doomed) {
  Constants& constants = immortal<Constants>();
  for (const Entry& entry : constants.entries.extract_if(doomed)) {
    Backoff& backoff = backoff_of(*entry.leaves[0]);
    backoff.strikes = entry.used ? 0 : std::min(backoff.strikes + 1, kMaxStrikes);
    backoff.refusals_left = backoff.strikes > kFreeStrikes ? 1 << backoff.strikes : 0;
    for (const NodePtr& leaf : entry.leaves) {
      --leaf->constants;
    }
    constants.bytes -= entry.bytes;
  }
}

} // namespace

bool ConstantKey::add(Node& node) {
  if (++nodes_ > kMaxNodes || node.kind == Kind::Convolution) {
    return false;
  }
  key_.append({static_cast<int64_t>(node.kind), static_cast<int64_t>(node.dtype)});
  if (node.is_buffer()) {
    if (leaves_.empty() || !node.device.is_cpu() || node.bytes() > kMaxContentBytes ||
        !is_dense(node.sizes, node.strides)) {
      key_.push_back(reinterpret_cast<int64_t>(&node));
      leaves_.push_back(NodePtr(&node));
      return true;
    }
    add(node.sizes);
    add(node.strides);
    const size_t start = key_.size();
    key_.append((node.bytes() + sizeof(int64_t) - 1) / sizeof(int64_t), 0);
    const char* contents =
        static_cast<const char*>(node.storage.data()) + node.offset * c10::elementSize(node.dtype);
    std::memcpy(&key_[start], contents, node.bytes());
    return true;
  }
  key_.push_back(node.primitive ? node.primitive->id : -1);
  // A pointwise node's shape follows from its inputs'.
  if (node.kind != Kind::Pointwise) {
    key_.append({node.dims, node.offset});
    add(node.sizes);
    add(node.strides);
    add(node.base_strides);
  }
  for (const Number& scalar : node.scalars) {
    key_.append({static_cast<int64_t>(scalar.type), scalar.bits()});
  }
  key_.push_back(node.inputs.size());
  return std::all_of(
      node.inputs.begin(), node.inputs.end(), [&](const NodePtr& input) { return add(*input); });
}

const Constant* ConstantKey::find() const {
  const Entry* entry = immortal<Constants>().entries.find(key_);
  if (!entry) {
    return nullptr;
  }
  entry->used = true;
  return &entry->constant;
}

bool ConstantKey::admit(Admit rule, int64_t bytes, const Policy& policy) const {
  bool stable = !leaves_.empty();
  for (const NodePtr& leaf : leaves_) {
    stable &= std::exchange(backoff_of(*leaf).seen, true) || policy.force ||
        (rule == Admit::Borrowed && leaf->watch);
  }
  if (!stable) {
    return false;
  }
  Node& weight = *leaves_[0];
  if (weight.constants >= kMaxEntriesPerWeight) {
    forget_constants_of(weight);
  }
  if (Backoff& backoff = backoff_of(weight); backoff.refusals_left > 0) {
    --backoff.refusals_left;
    return false;
  }
  return immortal<Constants>().bytes + bytes <= limits.constant_bytes;
}

void ConstantKey::insert(Constant constant, int64_t bytes) const {
  Constants& constants = immortal<Constants>();
  if (!constants.entries.find(key_)) {
    constants.entries.insert(key_, {std::move(constant), leaves_, bytes});
    constants.bytes += bytes;
    for (const NodePtr& leaf : leaves_) {
      ++leaf->constants;
    }
  }
}

void reuse_constant(const NodePtr& node, IntArrayRef strides, Admit rule, const Policy& policy) {
  if (const auto location = locate(*node); location && same_layout(node->sizes, location->strides, strides)) {
    return;
  }
  ConstantKey key;
  if (node->is_buffer() || !key.add(*node)) {
    return;
  }
  key.add(strides);
  if (const Constant* constant = key.find()) {
    node->become_buffer(constant->weight.storage(), constant->weight.strides(), 0);
  } else if (key.admit(rule, node->bytes(), policy)) {
    force(node, strides, policy);
    key.insert({tensor_at(*locate(*node), node->sizes), {}}, node->bytes());
  }
}

void forget_constants_of(Node& leaf) {
  if (leaf.constants > 0) {
    drop_entries([&](const Entry& entry) {
      return std::any_of(
          entry.leaves.begin(), entry.leaves.end(), [&](auto& other) { return other.get() == &leaf; });
    });
  }
}

void sweep_constants() {
  drop_entries([](const Entry& entry) {
    return std::any_of(entry.leaves.begin(), entry.leaves.end(), [](const NodePtr& leaf) {
      return leaf->watch ? is_abandoned(*leaf) : leaf->owners == leaf->constants;
    });
  });
}

void clear_constants() {
  drop_entries([](const Entry&) { return true; });
}

} // namespace eagerlayout
