// The weight cache: values computed from weights alone (casts, other layouts, folded weights), kept between
// calls. Needs the Lock.
//
// Invariant: an entry holds the buffer nodes that it was made from, its leaves. A private leaf never changes.
// A borrowed leaf keeps its storage armed, and the write barrier drops the entry before an op changes the
// storage. The barrier misses other writes, such as those of native code, so an entry is also checked against
// its leaves' contents on the CPU, and recomputed in each forward pass on a GPU.
#pragma once

#include "base/policy.h"
#include "ir/node.h"

namespace eagerlayout {

struct WeightEntry {
  // The buffers that the value was made from, the weight first.
  c10::SmallVector<NodePtr, 8> leaves;
  int64_t bytes;
  // Only the code that made the key knows its type.
  std::shared_ptr<void> value;
  // Whether the entry has served a later call. Weights whose entries never do are admitted less and less
  // often.
  mutable bool used = false;
};

// When the cache takes a buffer to be a weight, and so admits a value that is made from it.
enum class Admit {
  // At once if the buffer is borrowed from a plain tensor, and otherwise as for SeenBefore.
  Borrowed,
  // Only if the buffer was a leaf of an earlier request.
  SeenBefore,
};

// The key of a cached value: the expressions that it is made from, the weight's first.
class WeightKey {
 public:
  // With `by_contents`, which is for the CPU only, small operands are identified by their contents, so that
  // they match even if the program recreates them for each call.
  explicit WeightKey(bool by_contents) : by_contents_(by_contents) {}

  // Returns false if the expression cannot be cached: it is too large or contains an extern node.
  bool add(Node& node);
  void add(IntArrayRef words) {
    key_.push_back(words.size());
    key_.append(words.begin(), words.end());
  }

  // Null on a miss. The pointer is valid until the cache next changes.
  const WeightEntry* find() const;
  // Whether the value is likely to be used again, and there is room for it.
  bool admit(Admit rule, int64_t bytes, const Policy& policy) const;
  // Does not overwrite an existing entry.
  void insert(int64_t bytes, std::shared_ptr<void> value) const;

  c10::ArrayRef<NodePtr> leaves() const {
    return leaves_;
  }

 private:
  const bool by_contents_;
  c10::SmallVector<int64_t, 256> key_;
  c10::SmallVector<NodePtr, 8> leaves_;
  int nodes_ = 0;
};

// Drops the entries made from `leaf`.
void forget_weights_made_from(Node& leaf);

// Drops the entries whose weights the program no longer has.
void sweep_weight_cache();

void clear_weight_cache();

} // namespace eagerlayout
