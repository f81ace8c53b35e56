// Computes the entries of the weight cache (ir/weight_cache.h), and checks that they are current. Needs the
// Lock.
#pragma once

#include "ir/weight_cache.h"

namespace eagerlayout {

struct CachedWeights {
  // Undefined if folding was tried and rejected. The entry then records that failure.
  at::Tensor weight, bias;
  // For prepacked weights: inputs up to m in magnitude give outputs up to gain * m + offset.
  double gain = 0, offset = 0;
  // For a fold on a GPU, whether it is accurate enough. Such an entry holds this verdict and no tensors.
  bool is_faithful = false;
};

// The cached weights, if their sources are unchanged. Otherwise calls `make` and caches its result, or
// returns nothing if the cache does not admit the key.
std::optional<CachedWeights> find_or_make(
    WeightKey& key,
    Admit rule,
    int64_t bytes,
    const Policy& policy,
    c10::function_ref<CachedWeights()> make);

// If the cache admits a pending weight, turns its node into a buffer with `strides`. On entry `pass` is the
// forward pass (see weight_refresh.h) that the layer's input descends from; on return it is the pass of the
// layer's output.
void use_weight_cache(const NodePtr& node, IntArrayRef strides, Admit rule, Pass& pass, const Policy& policy);

// Like use_weight_cache(), but also caches a buffer's copy in another layout. The result may still be
// pending.
NodePtr cached_weight(NodePtr weight, IntArrayRef strides, Pass& pass, const Policy& policy);

} // namespace eagerlayout
