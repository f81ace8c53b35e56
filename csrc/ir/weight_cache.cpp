#include "ir/weight_cache.h"

#include "base/key_map.h"
#include "base/limits.h"
#include "ir/operand.h"

namespace eagerlayout {
namespace {

using Kind = Node::Kind;

// The most nodes that a key describes, and the largest operand that it identifies by contents.
constexpr int kMaxNodes = 128;
constexpr int64_t kMaxContentBytes = 32 << 10;
// Lets one weight serve this many call sites. Beyond that, all its entries are dropped.
constexpr int kMaxEntriesPerWeight = 16;
// After this many entries that were never used, a weight is refused for exponentially longer each time.
constexpr int kFreeStrikes = 2;
constexpr int kMaxStrikes = 10;

struct WeightCache {
  KeyMap<WeightEntry> entries;
  ByDevice<int64_t> bytes;
};

// A borrowed node lives only while something reads it, so its admission state is kept in its storage's
// record.
Backoff& backoff_of(Node& leaf) {
  return leaf.borrowed ? leaf.borrowed->backoff : leaf.backoff;
}

template <class Predicate>
void drop_entries(Predicate doomed) {
  WeightCache& cache = immortal<WeightCache>();
  for (const WeightEntry& entry : cache.entries.extract_if(doomed)) {
    Backoff& backoff = backoff_of(*entry.leaves[0]);
    backoff.strikes = entry.used ? 0 : std::min(backoff.strikes + 1, kMaxStrikes);
    backoff.refusals_left = backoff.strikes > kFreeStrikes ? 1 << backoff.strikes : 0;
    for (const NodePtr& leaf : entry.leaves) {
      --leaf->cache_entries;
    }
    cache.bytes[entry.leaves[0]->device] -= entry.bytes;
  }
}

} // namespace

bool WeightKey::add(Node& node) {
  if (++nodes_ > kMaxNodes || node.kind == Kind::Extern) {
    return false;
  }
  key_.append({static_cast<int64_t>(node.kind), static_cast<int64_t>(node.dtype)});
  if (node.is_buffer()) {
    if (leaves_.empty() || !by_contents_ || node.bytes() > kMaxContentBytes ||
        !is_dense(node.sizes, node.strides)) {
      // Each lane borrows a weight as a node of its own, and all share the entry.
      if (node.borrowed && node.device.is_cuda()) {
        key_.append({reinterpret_cast<int64_t>(node.borrowed), node.offset});
        add(node.sizes);
        key_.append(node.strides);
      } else {
        key_.push_back(reinterpret_cast<int64_t>(&node));
      }
      leaves_.push_back(NodePtr(&node));
      return true;
    }
    add(node.sizes);
    add(node.strides);
    const size_t start = key_.size();
    key_.append((node.bytes() + sizeof(int64_t) - 1) / sizeof(int64_t), 0);
    std::memcpy(&key_[start], tensor_at(*locate(node), node.sizes).const_data_ptr(), node.bytes());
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

const WeightEntry* WeightKey::find() const {
  return immortal<WeightCache>().entries.find(key_);
}

void WeightKey::insert(int64_t bytes, std::shared_ptr<void> value) const {
  if (!find()) {
    WeightCache& cache = immortal<WeightCache>();
    cache.bytes[leaves_[0]->device] += bytes;
    for (const NodePtr& leaf : leaves_) {
      ++leaf->cache_entries;
    }
    cache.entries.insert(key_, {leaves_, bytes, std::move(value)});
  }
}

bool WeightKey::admit(Admit rule, int64_t bytes, const Policy& policy) const {
  bool stable = !leaves_.empty();
  for (const NodePtr& leaf : leaves_) {
    stable &= std::exchange(backoff_of(*leaf).seen, true) || policy.force ||
        (rule == Admit::Borrowed && leaf->borrowed);
  }
  if (!stable) {
    return false;
  }
  Node& weight = *leaves_[0];
  if (weight.cache_entries >= kMaxEntriesPerWeight) {
    forget_weights_made_from(weight);
  }
  if (Backoff& backoff = backoff_of(weight); backoff.refusals_left > 0) {
    --backoff.refusals_left;
    return false;
  }
  return immortal<WeightCache>().bytes[weight.device] + bytes <= limits.weight_cache_bytes;
}

void forget_weights_made_from(Node& leaf) {
  if (leaf.cache_entries > 0) {
    drop_entries([&](const WeightEntry& entry) {
      return std::any_of(
          entry.leaves.begin(), entry.leaves.end(), [&](auto& other) { return other.get() == &leaf; });
    });
  }
}

void sweep_weight_cache() {
  drop_entries([](const WeightEntry& entry) {
    return std::any_of(entry.leaves.begin(), entry.leaves.end(), [](const NodePtr& leaf) {
      return leaf->borrowed ? is_abandoned(*leaf) : leaf->holders == 0;
    });
  });
}

void clear_weight_cache() {
  drop_entries([](const WeightEntry&) { return true; });
}

} // namespace eagerlayout
