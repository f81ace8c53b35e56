#include "eval/cached_weights.h"

#include "base/lock.h"
#include "eval/evaluate.h"
#include "eval/fingerprint.h"
#include "eval/weight_refresh.h"
#include "ir/operand.h"

namespace eagerlayout {
namespace {

// The last word of a key, which names the type of its entry.
enum EntryType : int64_t { kHashedWeights, kRefreshedWeight };

struct HashedWeights {
  CachedWeights weights;
  uint64_t fingerprint;
};

// Whether cached weights are recomputed in each forward pass (see weight_refresh.h) instead of being checked
// by a hash. Triton's interpreter counts as a GPU.
bool refreshes(c10::Device device, const Policy& policy) {
  return device.is_cuda() || policy.backend(device) == Backend::Triton;
}

// A hash of the contents of the key's borrowed buffers on the CPU.
uint64_t fingerprint(const WeightKey& key) {
  uint64_t hash = 0;
  for (const NodePtr& leaf : key.leaves()) {
    if (leaf->borrowed && leaf->device.is_cpu()) {
      const at::Tensor source = tensor_at(*locate(*leaf), leaf->sizes);
      run_paused(c10::kCPU, leaf->bytes(), [&] { hash = hash_contents(source, hash); });
    }
  }
  return hash;
}

// Finds or adds the key's cache entry. Null if the value is not worth caching.
std::shared_ptr<RefreshedWeight>
find_refreshed(WeightKey& key, Admit rule, Node& value, IntArrayRef strides, const Policy& policy) {
  key.add(int64_t{kRefreshedWeight});
  if (const WeightEntry* entry = key.find()) {
    entry->used = true;
    return std::static_pointer_cast<RefreshedWeight>(entry->value);
  }
  if (!key.admit(rule, value.bytes(), policy)) {
    return nullptr;
  }
  auto refreshed = std::make_shared<RefreshedWeight>(value, strides);
  key.insert(value.bytes(), refreshed);
  return refreshed;
}

} // namespace

std::optional<CachedWeights> find_or_make(
    WeightKey& key,
    Admit rule,
    int64_t bytes,
    const Policy& policy,
    c10::function_ref<CachedWeights()> make) {
  key.add(int64_t{kHashedWeights});
  if (!key.find() && !key.admit(rule, bytes, policy)) {
    return std::nullopt;
  }
  const uint64_t contents = fingerprint(key);
  if (const WeightEntry* entry = key.find()) {
    if (const auto& cached = *static_cast<const HashedWeights*>(entry->value.get());
        cached.fingerprint == contents) {
      entry->used = true;
      return cached.weights;
    }
    forget_weights_made_from(*key.leaves()[0]);
    if (!key.admit(rule, bytes, policy)) {
      return std::nullopt;
    }
  }
  const CachedWeights weights = make();
  // Another thread may have written to the sources during make().
  if (fingerprint(key) == contents) {
    key.insert(
        weights.weight.defined() ? bytes : 0,
        std::make_shared<HashedWeights>(HashedWeights{weights, contents}));
  }
  return weights;
}

void use_weight_cache(
    const NodePtr& node,
    IntArrayRef strides,
    Admit rule,
    Pass& pass,
    const Policy& policy) {
  if (const auto location = locate(*node); location && same_layout(node->sizes, location->strides, strides)) {
    return;
  }
  // A refresh needs compiled kernels: through ATen it would only repeat the work that eager does.
  const bool is_refreshed = refreshes(node->device, policy);
  WeightKey key(/*by_contents=*/!is_refreshed);
  if (node->is_buffer() || (is_refreshed && !policy.compiles(node->device)) || !key.add(*node)) {
    return;
  }
  key.add(strides);
  if (is_refreshed) {
    if (const std::shared_ptr<RefreshedWeight> refreshed =
            find_refreshed(key, rule, *node, strides, policy)) {
      node->become_buffer(RefreshedWeight::use(refreshed, pass, policy), strides, 0);
    }
    return;
  }
  const std::optional<CachedWeights> weights = find_or_make(key, rule, node->bytes(), policy, [&] {
    evaluate(node, strides, policy);
    return CachedWeights{tensor_at(*locate(*node), node->sizes), {}};
  });
  if (weights && !node->is_buffer()) {
    node->become_buffer(weights->weight.storage(), weights->weight.strides(), 0);
  }
}

NodePtr cached_weight(NodePtr weight, IntArrayRef strides, Pass& pass, const Policy& policy) {
  if (weight->is_buffer() && !same_layout(weight->sizes, weight->strides, strides)) {
    weight = make_copy(std::move(weight));
  }
  use_weight_cache(weight, strides, Admit::Borrowed, pass, policy);
  return weight;
}

} // namespace eagerlayout
