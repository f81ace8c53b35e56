// The nodes under a demand, numbered, and a key that describes them exactly. Needs the Lock.
#pragma once

#include "force.h"

namespace eagerlayout {

// Invariant: two demands with equal keys differ only in addresses and scalars, so one's task serves the
// other. Whatever a Region or a Schedule decides by must therefore be in the key.
class Graph {
 public:
  Graph(const Demand& demand, const Policy& policy);

  // Good until the next Graph is made.
  int number_of(Node& node);
  Node& operator[](int number) const {
    return *nodes_[number];
  }

  // Empty if the graph is too large to be worth describing.
  c10::SmallVector<int64_t, 512> key;

 private:
  void describe(Node& node, const Demand& demand);
  void add(IntArrayRef words) {
    key.append(words.begin(), words.end());
  }

  const uint64_t identity_;
  c10::SmallVector<Node*, 64> nodes_;
};

} // namespace eagerlayout
