// Values made from weights alone (casts, other layouts, folded weights), kept between calls.
//
// Invariant: an entry holds the buffer nodes that it was made from. A borrowed one keeps its storage armed,
// and the write barrier drops the entry before the storage changes; a private one never changes. Needs the
// Lock.
#pragma once

#include "key_map.h"
#include "node.h"

namespace eagerlayout {

struct Policy;

struct Constant {
  // Undefined if making them was tried and did not work out.
  at::Tensor weight, bias;
  // For prepacked weights: inputs up to m in magnitude give outputs up to gain * m + offset.
  double gain = 0, offset = 0;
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
  // False if the expression is no constant.
  bool add(Node& node);
  void add(IntArrayRef words) {
    key_.push_back(words.size());
    key_.append(words.begin(), words.end());
  }

  const Constant* find() const;
  // Whether the constant is likely to be used again, and there is room.
  bool admit(Admit rule, int64_t bytes, const Policy& policy) const;
  void insert(Constant constant, int64_t bytes) const;

 private:
  c10::SmallVector<int64_t, 256> key_;
  c10::SmallVector<NodePtr, 8> leaves_;
  int nodes_ = 0;
};

// Turns a pending weight into a buffer with `strides` by way of the cache, if it qualifies.
void reuse_constant(const NodePtr& node, IntArrayRef strides, Admit rule, const Policy& policy);

// Drops the entries made from `leaf`.
void forget_constants_of(Node& leaf);

// Drops the entries whose weights the program no longer has.
void sweep_constants();

void clear_constants();

} // namespace eagerlayout
