// Computes the values in the weight cache, and checks that they are current. Needs the Lock.
#pragma once

#include "ir/weight_cache.h"

namespace eagerlayout {

struct CachedWeights {
  // Undefined if making them was tried and did not work out.
  at::Tensor weight, bias;
  // For prepacked weights: inputs up to m in magnitude give outputs up to gain * m + offset.
  double gain = 0, offset = 0;
  // On a GPU, where only this verdict on a fold is kept.
  bool is_faithful = false;
};

// The cached constant if its sources are unchanged, or else what `make` returns, if that is worth keeping.
std::optional<CachedWeights> find_or_make(
    WeightKey& key,
    Admit rule,
    int64_t bytes,
    const Policy& policy,
    c10::function_ref<CachedWeights()> make);

// Turns a pending weight into a buffer with `strides` by way of the cache, if it qualifies. `pass` is the
// forward pass that the layer's input descends from, and becomes its output's.
void use_weight_cache(const NodePtr& node, IntArrayRef strides, Admit rule, Pass& pass, const Policy& policy);

// The weight, by way of the cache, as a node that may still be pending.
NodePtr cached_weight(NodePtr weight, IntArrayRef strides, Pass& pass, const Policy& policy);

} // namespace eagerlayout
