#include "torch_headers.h"

#include "constants.h"
#include "fingerprint.h"
#include "force.h"
#include "policy.h"
#include "refresh.h"
#include "watch.h"

namespace eagerlayout {
namespace {

using Kind = Node::Kind;

constexpr int kMaxNodes = 128;
constexpr int64_t kMaxContentBytes = 32 << 10;
// One weight may serve this many call sites.
constexpr int kMaxEntriesPerWeight = 16;
// After this many entries that were never used, a weight is turned down for exponentially longer each time.
constexpr int kFreeStrikes = 2;
constexpr int kMaxStrikes = 10;

struct Entry {
  c10::SmallVector<NodePtr, 8> leaves;
  int64_t bytes;
  // Either this, or the next two.
  std::shared_ptr<Derived> derived;
  Constant constant = {};
  uint64_t fingerprint = 0;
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

void insert_entry(IntArrayRef key, Entry entry) {
  Constants& constants = immortal<Constants>();
  if (!constants.entries.find(key)) {
    constants.bytes += entry.bytes;
    for (const NodePtr& leaf : entry.leaves) {
      ++leaf->constants;
    }
    constants.entries.insert(key, std::move(entry));
  }
}

// Triton's interpreter stands in for a GPU.
bool refreshes(c10::Device device, const Policy& policy) {
  return device.is_cuda() || (policy.interprets && policy.compiles(device));
}

} // namespace

bool ConstantKey::add(Node& node) {
  if (++nodes_ > kMaxNodes || node.kind == Kind::Convolution) {
    return false;
  }
  key_.append({static_cast<int64_t>(node.kind), static_cast<int64_t>(node.dtype)});
  if (node.is_buffer()) {
    if (leaves_.empty() || !by_contents_ || node.bytes() > kMaxContentBytes ||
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

uint64_t ConstantKey::fingerprint() const {
  uint64_t hash = 0;
  for (const NodePtr& leaf : leaves_) {
    if (leaf->watch && leaf->device.is_cpu()) {
      const at::Tensor source = tensor_at(*locate(*leaf), leaf->sizes);
      run_paused(c10::kCPU, leaf->bytes(), [&] { hash = hash_contents(source, hash); });
    }
  }
  return hash;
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

std::optional<Constant> ConstantKey::find_or_make(
    Admit rule,
    int64_t bytes,
    const Policy& policy,
    c10::function_ref<Constant()> make) const {
  const KeyMap<Entry>& entries = immortal<Constants>().entries;
  if (!entries.find(key_) && !admit(rule, bytes, policy)) {
    return std::nullopt;
  }
  const uint64_t contents = fingerprint();
  if (const Entry* entry = entries.find(key_); entry && entry->fingerprint == contents) {
    entry->used = true;
    return entry->constant;
  } else if (entry) {
    forget_constants_of(*leaves_[0]);
    if (!admit(rule, bytes, policy)) {
      return std::nullopt;
    }
  }
  const Constant constant = make();
  // Another thread may be writing.
  if (fingerprint() == contents) {
    insert_entry(key_, {leaves_, constant.weight.defined() ? bytes : 0, nullptr, constant, contents});
  }
  return constant;
}

std::shared_ptr<Derived>
ConstantKey::find_or_derive(Admit rule, Node& value, IntArrayRef strides, const Policy& policy) const {
  if (const Entry* entry = immortal<Constants>().entries.find(key_)) {
    entry->used = true;
    return entry->derived;
  }
  if (!admit(rule, value.bytes(), policy)) {
    return nullptr;
  }
  auto derived = std::make_shared<Derived>(value, strides);
  insert_entry(key_, {leaves_, value.bytes(), derived});
  return derived;
}

void reuse_constant(const NodePtr& node, IntArrayRef strides, Admit rule, Pass& pass, const Policy& policy) {
  if (const auto location = locate(*node); location && same_layout(node->sizes, location->strides, strides)) {
    return;
  }
  // Without kernels, computing it again in each pass is what eager does.
  const bool is_refreshed = refreshes(node->device, policy);
  ConstantKey key(/*by_contents=*/!is_refreshed);
  if (node->is_buffer() || (is_refreshed && !policy.compiles(node->device)) || !key.add(*node)) {
    return;
  }
  key.add(strides);
  key.add(int64_t{is_refreshed});
  if (is_refreshed) {
    if (const std::shared_ptr<Derived> derived = key.find_or_derive(rule, *node, strides, policy)) {
      node->become_buffer(Derived::use(derived, pass, policy).storage(), strides, 0);
    }
    return;
  }
  const std::optional<Constant> constant = key.find_or_make(rule, node->bytes(), policy, [&] {
    force(node, strides, policy);
    return Constant{tensor_at(*locate(*node), node->sizes), {}};
  });
  if (constant && !node->is_buffer()) {
    node->become_buffer(constant->weight.storage(), constant->weight.strides(), 0);
  }
}

NodePtr cached_weight(NodePtr weight, IntArrayRef strides, Pass& pass, const Policy& policy) {
  if (weight->is_buffer() && !same_layout(weight->sizes, weight->strides, strides)) {
    weight = make_copy(std::move(weight));
  }
  reuse_constant(weight, strides, Admit::Borrowed, pass, policy);
  return weight;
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
      return leaf->watch ? is_abandoned(*leaf) : leaf->cells == 0;
    });
  });
}

void clear_constants() {
  drop_entries([](const Entry&) { return true; });
}

} // namespace eagerlayout
