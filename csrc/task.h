// What a demand comes to, as data that names nodes only by their numbers in its Graph. A warm step finds each
// of its tasks in a cache, and so walks no region. Needs the Lock.
#pragma once

#include "graph.h"
#include "plan.h"

namespace eagerlayout {

struct Task {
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
    size_t slot;
  };
  // A Binding, with the node's number.
  struct Input {
    int node, scalar;
    ScalarType type;
    size_t slot;
  };

  // A buffer that the kernel reads just where it writes, and only on the way to its one output.
  struct Donor {
    int node;
    // How many of the kernel's nodes hold it. If nothing else does, it dies with them.
    int readers;
  };

  // The kernel's arguments for this graph, but for the outputs' addresses.
  Arguments bind(const Graph& graph) const;
  // Memory for an output: a donor's, if nothing could read that afterwards.
  c10::Storage storage_for(const Output& output, const Graph& graph) const;

  // If any, they must be stored first, and nothing below `unplannable` is set.
  std::vector<Prerequisite> prerequisites;
  bool unplannable = false;

  std::shared_ptr<Plan> plan;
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
};

std::shared_ptr<const Task> find_task(Graph& graph, const Demand& demand, const Policy& policy);

} // namespace eagerlayout
