// Values made from weights alone (casts, other layouts, folded weights), kept between calls. Needs the Lock.
//
// Invariant: an entry holds the buffer nodes that it was made from. A private one never changes. A borrowed
// one keeps its storage armed, and the write barrier drops the entry before an op changes the storage. Since
// the barrier misses other writes, an entry is also checked against its sources' contents on the CPU, and
// computed again in each forward pass on a GPU.
#pragma once

#include "key_map.h"
#include "node.h"

namespace eagerlayout {

struct Policy;
class Derived;

struct Constant {
  // Undefined if making them was tried and did not work out.
  at::Tensor weight, bias;
  // For prepacked weights: inputs up to m in magnitude give outputs up to gain * m + offset.
  double gain = 0, offset = 0;
  // On a GPU, where only this verdict on a fold is kept.
  bool is_faithful = false;
};

enum class Admit {
  // Values that the program keeps in plain tensors are taken for weights at once.
  Borrowed,
  // Only values that were asked for before.
  SeenBefore,
};

// Names a constant by the expressions that it is made from, the weight's first.
class ConstantKey {
 public:
  // On the CPU, small operands may be named by their contents, so that they match even if made for each call.
  explicit ConstantKey(bool by_contents) : by_contents_(by_contents) {}

  // False if the expression is no constant.
  bool add(Node& node);
  void add(IntArrayRef words) {
    key_.push_back(words.size());
    key_.append(words.begin(), words.end());
  }

  // The cached constant, or else what `make` returns, if that is worth keeping.
  std::optional<Constant>
  find_or_make(Admit rule, int64_t bytes, const Policy& policy, c10::function_ref<Constant()> make) const;
  // Where kernels compute it again in each pass: the cached form of `value`, if it is worth keeping.
  std::shared_ptr<Derived> find_or_derive(Admit rule, Node& value, IntArrayRef strides, const Policy& policy)
      const;

 private:
  // Whether the constant is likely to be used again, and there is room.
  bool admit(Admit rule, int64_t bytes, const Policy& policy) const;
  // A hash of the contents of the borrowed buffers on the CPU.
  uint64_t fingerprint() const;

  const bool by_contents_;
  c10::SmallVector<int64_t, 256> key_;
  c10::SmallVector<NodePtr, 8> leaves_;
  int nodes_ = 0;
};

// Turns a pending weight into a buffer with `strides` by way of the cache, if it qualifies. `pass` is the
// forward pass that the layer's input descends from, and becomes its output's.
void reuse_constant(const NodePtr& node, IntArrayRef strides, Admit rule, Pass& pass, const Policy& policy);

// The weight, by way of the cache, as a node that may still be pending.
NodePtr cached_weight(NodePtr weight, IntArrayRef strides, Pass& pass, const Policy& policy);

// Drops the entries made from `leaf`.
void forget_constants_of(Node& leaf);

// Drops the entries whose weights the program no longer has.
void sweep_constants();

void clear_constants();

} // namespace eagerlayout
