// Runs a whole backward pass as one node of autograd's engine. For each node the engine copies the thread's
// state, takes locks, switches streams and allocates buffers for events, which takes longer than recording
// most nodes' ops. A pass on one thread and one stream, with none of the program's code in it, needs none of
// that. Its nodes run here in the engine's order, and the engine still provides the task, its callbacks and
// its errors.
#pragma once

#include <torch/csrc/autograd/function.h>

#include "base/common.h"

namespace eagerlayout {

// The nodes that a backward pass reaches. The tensors at its roots keep them alive.
struct BackwardGraph {
  struct Vertex {
    torch::autograd::Node* node;
    // Where the node's edges start in `targets`, and how many edges lead to the node.
    uint32_t first_edge = 0, dependencies = 0;
  };

  // Returns nothing as soon as `accepts` refuses a node.
  static std::optional<BackwardGraph> walk(
      c10::ArrayRef<torch::autograd::Node*> roots,
      c10::function_ref<bool(torch::autograd::Node&)> accepts);

  // The roots come first.
  std::vector<Vertex> vertices;
  // For each edge of each node, the index of the vertex that it leads to, if it is valid.
  std::vector<uint32_t> targets;
};

// A tensor like `root`, whose backward pass is that of `root` into every leaf. Undefined if the engine must
// run the nodes itself. `graph` must be that of `root` alone, and hold only built-in nodes with no hooks. The
// pass must run on the calling thread and the default stream, and create no graph.
at::Tensor as_serial_pass(const at::Tensor& root, BackwardGraph graph);

bool is_serial_pass(const torch::autograd::Node& node);

// The node that this thread is running, in the engine or in a serial pass, or null.
torch::autograd::Node* running_node();

} // namespace eagerlayout
