// What a demand comes to, as data that names nodes only by their numbers in its Graph. A warm step finds each
// of its tasks in a cache, and so walks no region. Needs the Lock.
#pragma once

#include "device/kernel_cache.h"
#include "fusion/graph_key.h"

namespace eagerlayout {

struct FusionPlan {
  struct Prerequisite {
    int node;
    std::optional<Dims> strides;
  };
  struct Output {
    int node;
    Dims strides;
    int64_t bytes;
    // The root whose destination takes it, or -1 for a new buffer.
    int root;
    // Where its address goes among the arguments.
    size_t position;
  };
  // A Binding, with the node's number.
  struct Input {
    int node, scalar;
    ScalarType type;
    size_t position;
  };

  // A buffer that the kernel reads just where it writes, and only on the way to its one output.
  struct Donor {
    int node;
    // How many of the kernel's nodes hold it. If nothing else does, it dies with them.
    int readers;
  };

  // The kernel's arguments for this graph, but for the outputs' addresses.
  Arguments bind(const GraphKey& graph) const;
  // Memory for an output: a donor's, if nothing could read that afterwards.
  c10::Storage storage_for(const Output& output, const GraphKey& graph) const;

  // If any, they must be stored first, and nothing below `unplannable` is set.
  std::vector<Prerequisite> prerequisites;
  bool unplannable = false;

  std::shared_ptr<KernelSlot> slot;
  Extents extents;
  std::vector<int64_t> arguments;
  std::vector<Input> inputs;
  // The roots come first.
  c10::SmallVector<Output, 1> outputs;
  // The pending nodes that the kernel evaluates.
  std::vector<int> computed;
  // If the one output is a ReLU with one large input: that input. Else -1.
  int relu_source = -1;
  c10::SmallVector<Donor, 2> donors;
  // The computed nodes that have no use once the output is stored.
  std::vector<int> dying;
};

std::shared_ptr<const FusionPlan> find_plan(GraphKey& graph, const Demand& demand, const Policy& policy);

} // namespace eagerlayout
