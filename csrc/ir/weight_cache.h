// Values made from weights alone (casts, other layouts, folded weights), kept between calls. Needs the Lock.
//
// Invariant: an entry holds the buffer nodes that it was made from. A private one never changes. A borrowed
// one keeps its storage armed, and the write barrier drops the entry before an op changes the storage. Since
// the barrier misses other writes, an entry is also checked against its sources' contents on the CPU, and
// computed again in each forward pass on a GPU.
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
  // Whether it has served a later call. Weights whose entries never do are admitted less and less often.
  mutable bool used = false;
};

enum class Admit {
  // Values that the program keeps in plain tensors are taken for weights at once.
  Borrowed,
  // Only values that were asked for before.
  SeenBefore,
};

// Names a constant by the expressions that it is made from, the weight's first.
class WeightKey {
 public:
  // On the CPU, small operands may be named by their contents, so that they match even if made for each call.
  explicit WeightKey(bool by_contents) : by_contents_(by_contents) {}

  // False if the expression is no constant.
  bool add(Node& node);
  void add(IntArrayRef words) {
    key_.push_back(words.size());
    key_.append(words.begin(), words.end());
  }

  // Good until the cache next changes.
  const WeightEntry* find() const;
  // Whether the value is likely to be used again, and there is room for it.
  bool admit(Admit rule, int64_t bytes, const Policy& policy) const;
  // Keeps an entry that is there already.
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
