// A request to compute pending values.
#pragma once

#include "ir/node.h"

namespace eagerlayout {

struct Root {
  NodePtr node;
  // The strides to store it with; by default it follows its inputs. A request, which a node that turns
  // out to be a buffer already does not meet.
  std::optional<Dims> strides = std::nullopt;
  // A plain tensor to write it into instead, which no pending node reads except at the same index. The node
  // stays pending.
  const at::Tensor* destination = nullptr;
};

struct Demand {
  // Of one shape and one device.
  c10::ArrayRef<Root> roots;
  // The arguments of the op that asks. They are alive now, which says nothing about later.
  c10::ArrayRef<Node*> arguments = {};
  // Values that the next kernel reads anyway, so that recomputing from them costs no traffic.
  c10::ArrayRef<Node*> read_again = {};
  // Pending values to store too, if they read what the roots do. The sums that wait are always tried.
  c10::ArrayRef<NodePtr> siblings = {};
  // Store every value on the way that a tensor holds, however cheap it would be to recompute.
  bool store_live = false;
};

} // namespace eagerlayout
