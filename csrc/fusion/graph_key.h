// The key of the fusion plan cache. It numbers the nodes below a demand's roots, and describes them with
// their exact sizes. Needs the Lock.
#pragma once

#include "base/policy.h"
#include "fusion/demand.h"

namespace eagerlayout {

// Invariant: two demands with equal keys differ only in addresses and scalars, so they can share a fusion
// plan. Everything that plan_region(), merge_pair_axes() or LoopNest bases a decision on must therefore be in
// the key.
class GraphKey {
 public:
  GraphKey(const Demand& demand, const Policy& policy);

  // The number is valid until the next GraphKey is made.
  int number_of(Node& node);
  Node& operator[](int number) const {
    return *nodes_[number];
  }

  c10::ArrayRef<Node*> nodes() const {
    return nodes_;
  }

  // Empty if the graph is too large to be worth describing.
  c10::SmallVector<int64_t, 256> key;

 private:
  void describe(Node& node, const Demand& demand);
  // Appends a varint with 15 bits to a digit. Most numbers are small, and a short key is faster to look up.
  C10_ALWAYS_INLINE void add(uint64_t number) {
    constexpr uint64_t kMore = 1 << 15;
    for (; number >= kMore; number /= kMore) {
      digits_.push_back(number % kMore | kMore);
    }
    digits_.push_back(number);
  }
  void add_each(IntArrayRef numbers) {
    for (int64_t number : numbers) {
      add(number);
    }
  }

  const uint64_t identity_;
  c10::SmallVector<Node*, 64> nodes_;
  c10::SmallVector<uint16_t, 1024> digits_;
};

} // namespace eagerlayout
