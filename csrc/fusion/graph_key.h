// The nodes under a demand, numbered, and a key that describes them exactly. Needs the Lock.
#pragma once

#include "base/policy.h"
#include "fusion/demand.h"

namespace eagerlayout {

// Invariant: two demands with equal keys differ only in addresses and scalars, so one's task serves the
// other. Whatever a Region or a Schedule decides by must therefore be in the key.
class GraphKey {
 public:
  GraphKey(const Demand& demand, const Policy& policy);

  // Good until the next Graph is made.
  int number_of(Node& node);
  Node& operator[](int number) const {
    return *nodes_[number];
  }

  // Empty if the graph is too large to be worth describing.
  c10::SmallVector<int64_t, 256> key;

 private:
  void describe(Node& node, const Demand& demand);
  // Most numbers are small, and a short key is a fast one: each takes as many digits as it needs.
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
