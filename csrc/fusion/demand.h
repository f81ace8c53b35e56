// A demand: a request to evaluate some pending nodes, its roots.
#pragma once

#include "ir/operand.h"

namespace eagerlayout {

struct Root {
  NodePtr node;
  // The strides to store the node with; by default they follow its inputs' layout. They are ignored if the
  // node turns out to be a buffer already.
  std::optional<Dims> strides = std::nullopt;
  // Memory to write the value into, instead of a new buffer. The node then stays pending. A pending node may
  // read this memory only at the index that is being written.
  const Operand* destination = nullptr;
  // If set, each element is instead added to the destination at this position along `dim`, as by
  // `scatter_add_`. The index is as for make_gather().
  NodePtr index = {};
  int dim = 0;
};

struct Demand {
  // All roots have the same shape and device.
  c10::ArrayRef<Root> roots;
  // The arguments of the op that makes the demand. Their tensors are alive during the call, so that use is no
  // sign that they will be needed later.
  c10::ArrayRef<Node*> arguments = {};
  // Values that the next kernel reads anyway, so that recomputing from them costs no traffic.
  c10::ArrayRef<Node*> read_again = {};
  // Pending values to store in the same kernel if they share an input with the roots: see siblings.h.
  // evaluate() always adds the waiting sums.
  c10::ArrayRef<NodePtr> siblings = {};
  // Whether to store every intermediate that a lazy storage holds, however cheap it would be to recompute.
  bool store_live = false;
  // Whether the roots are pending writes: see ir/pending_writes.h. They become their destinations' buffers,
  // and any node may read the memory that they overwrite.
  bool are_pending_writes = false;
};

} // namespace eagerlayout
