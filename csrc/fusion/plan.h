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
    // The position of the output's address among the arguments.
    size_t position;
  };
  // A Binding, with the node's number.
  struct Input {
    int node, scalar;
    ScalarType type;
    size_t position;
  };

  // An input buffer whose memory the kernel's single output may reuse. The kernel reads it only at the
  // element that it writes, and no node that it leaves pending reads it.
  struct Donor {
    int node;
    // How many references to the buffer come from nodes that the kernel computes. If there are no others, the
    // buffer dies with those nodes.
    int readers;
  };

  // The kernel's arguments for this graph, except for the outputs' addresses.
  KernelArguments bind(const GraphKey& graph) const;
  // Memory for an output: a donor's if nothing could read the donor afterwards, or else a new buffer.
  c10::Storage storage_for(const Output& output, const GraphKey& graph) const;

  // Values that must be stored first. If there are any, the fields after `unplannable` are not set.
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
  // If the only output is a ReLU computed from one large buffer, that buffer's number, or else -1. The ReLU
  // can later be rematerialised from it: see Memo::pending_form.
  int relu_source = -1;
  c10::SmallVector<Donor, 2> donors;
  // The computed nodes that have no use once the output is stored.
  std::vector<int> dying;
};

// Returns the cached plan for the graph, or makes one.
std::shared_ptr<const FusionPlan> find_plan(GraphKey& graph, const Demand& demand, const Policy& policy);

} // namespace eagerlayout
