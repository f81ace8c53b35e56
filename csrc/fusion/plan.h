// A fusion plan: how to evaluate a demand, as data that refers to nodes only by their numbers in the
// GraphKey. Plans are cached by that key, so a warm step plans no region. Needs the Lock.
#pragma once

#include "device/kernel_cache.h"
#include "fusion/graph_key.h"
#include "ir/kernel_arguments.h"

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
    // The index of the root whose destination receives the output, or -1 for a new buffer.
    int root;
  };
  // A Binding, with the node's number.
  struct Input {
    int node, scalar;
    ScalarType type;
    size_t position;
  };

  // One launch of a kernel.
  struct Part {
    // Sets the kernel's arguments for this graph, except for the outputs' addresses.
    void bind(const GraphKey& graph, KernelArguments& bound) const;

    std::shared_ptr<KernelSlot> slot;
    Extents extents;
    std::vector<int64_t> arguments;
    std::vector<Input> inputs;
    // Where each output's address is added to the arguments.
    c10::SmallVector<size_t, 4> output_positions;
  };

  // An input buffer whose memory an output may overwrite. The kernel reads it only to compute the element
  // that it writes there, and no node that it leaves pending reads it.
  struct Donor {
    int node;
    size_t output;
    // How many references to the buffer come from nodes that the kernel computes. If there are no others, the
    // buffer dies with those nodes.
    int readers;
  };

  // Whether `buffer` is a donor for the output, and nothing could read it after the kernel.
  bool may_overwrite(const Node& buffer, size_t output, const GraphKey& graph) const;
  // Memory for an output: a donor's, or else a new buffer.
  c10::Storage storage_for(size_t output, const GraphKey& graph) const;

  // Values that must be stored first. If there are any, the fields after `unplannable` are not set.
  std::vector<Prerequisite> prerequisites;
  bool unplannable = false;

  // There is one, unless a concatenation is read piecewise.
  c10::SmallVector<Part, 1> parts;
  // The roots come first.
  c10::SmallVector<Output, 1> outputs;
  // The pending nodes that the kernel evaluates.
  std::vector<int> computed;
  // If the only output is a ReLU computed from one large buffer, that buffer's number, or else -1. The ReLU
  // can later be rematerialised from it: see Memo::pending_form.
  int relu_source = -1;
  c10::SmallVector<Donor, 2> donors;
  // The computed nodes that have no use once the outputs are stored.
  std::vector<int> dying;
};

// Returns the cached plan for the graph, or makes one.
std::shared_ptr<const FusionPlan> find_plan(GraphKey& graph, const Demand& demand, const Policy& policy);

} // namespace eagerlayout
