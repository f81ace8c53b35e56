#include "torch_headers.h"

#include "companions.h"
#include "folding.h"
#include "force.h"
#include "policy.h"
#include "region.h"
#include "replay.h"
#include "streams.h"
#include "task.h"

namespace eagerlayout {
namespace {

using Roots = c10::SmallVector<Root, 6>;

// From a norm's parameter gradient down to the activation's backward.
constexpr int kLevelsToActivation = 4;

void write(const at::Tensor& destination, Node& value) {
  destination.copy_(tensor_at(*locate(value), value.sizes));
}

// With no kernels to wait for, each node is simply computed in turn.
void replay_roots(const Roots& roots) {
  ++counters.replays;
  for (const Root& root : roots) {
    replay(*root.node, root.destination ? std::nullopt : root.strides);
  }
  for (const Root& root : roots) {
    if (root.destination) {
      write(*root.destination, *root.node);
    }
  }
}

// Stores just what the kernel would, in its layouts, so that later plans are those of a warm step.
void replay_task(const Task& task, const Roots& roots, c10::ArrayRef<NodePtr> stored) {
  ++counters.replays;
  c10::SmallVector<NodePtr, 8> results;
  {
    GraphCopier copier;
    for (const NodePtr& node : stored) {
      results.push_back(copier.copy(*node));
    }
  }
  for (size_t i = 0; i < results.size(); ++i) {
    const Task::Output& output = task.outputs[i];
    if (results[i]->is_buffer()) {
      results[i] = make_copy(results[i]);
    }
    replay(*results[i], output.root >= 0 ? std::nullopt : std::optional(output.strides));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (const int root = task.outputs[i].root; root >= 0) {
      write(*roots[root].destination, *results[i]);
    } else {
      stored[i]->become(*results[i]);
    }
  }
}

void launch_task(const Task& task, const Kernel& kernel, const Graph& graph, const Roots& roots) {
  const c10::Device device = roots[0].node->device;
  Arguments arguments = task.bind(graph);
  c10::SmallVector<c10::Storage, 8> buffers(task.outputs.size());
  int64_t bytes = 0;
  for (size_t i = 0; i < buffers.size(); ++i) {
    const Task::Output& output = task.outputs[i];
    if (output.root < 0) {
      buffers[i] = task.storage_for(output, graph);
    }
    arguments[output.slot] = output.root < 0 ? reinterpret_cast<int64_t>(buffers[i].data())
                                             : address_of(*roots[output.root].destination);
    bytes += output.bytes;
  }
  launch(kernel, task.extents, arguments, device);
  if (reporting) {
    report("fusion", kernel.name, bytes);
  }
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (buffers[i]) {
      graph[task.outputs[i].node].become_buffer(std::move(buffers[i]), task.outputs[i].strides, 0);
    }
  }
}

void run(const Task& task, const Graph& graph, const Roots& roots, const Policy& policy) {
  // Storing one output drops the expressions that kept the others alive.
  c10::SmallVector<NodePtr, 8> stored;
  for (const Task::Output& output : task.outputs) {
    stored.push_back(NodePtr(&graph[output.node]));
  }
  for (int number : task.computed) {
    ++graph[number].times_computed;
  }
  // Autograd saves a ReLU's output, and the backward of the batch norm before it reads the source anyway.
  Node* source = task.relu_source >= 0 ? &graph[task.relu_source] : nullptr;
  NodePtr expression = source && source->cells > 0 ? make_twin(*stored[0]) : NodePtr();
  if (const Kernel* kernel = kernel_of(task.plan, policy)) {
    launch_task(task, *kernel, graph, roots);
  } else {
    replay_task(task, roots, stored);
  }
  if (expression && source->cells > 0) {
    stored[0]->remember(std::move(expression), *source);
  }
}

// Runs one kernel for the roots, or else returns what must be stored first.
Roots attempt(const Demand& demand, const Roots& roots, const Policy& policy) {
  Graph graph(demand, policy);
  const std::shared_ptr<const Task> task = find_task(graph, demand, policy);
  Roots prerequisites;
  if (task->prerequisites.empty()) {
    run(*task, graph, roots, policy);
  } else if (task->unplannable) {
    replay_roots(roots);
  } else {
    for (const Task::Prerequisite& each : task->prerequisites) {
      prerequisites.push_back({NodePtr(&graph[each.node]), each.strides});
    }
  }
  return prerequisites;
}

// Swaps stored values below `node` for their expressions in `sources`.
void recompute_from(Node& node, c10::ArrayRef<Node*> sources, int levels) {
  for (NodePtr& input : node.inputs) {
    if (input->source && contains(sources, input->source)) {
      input = NodePtr(input->expression);
    } else if (levels > 0) {
      recompute_from(*input, sources, levels - 1);
    }
  }
}

} // namespace

void force(const Demand& demand, const Policy& policy) {
  const c10::Device device = demand.roots[0].node->device;
  OnDefaultStream stream(device);
  for (const Root& root : demand.roots) {
    run_convolutions(*root.node, policy);
  }
  if (!demand.read_again.empty() && !demand.read_again[0]->derived.empty()) {
    for (const Root& root : demand.roots) {
      recompute_from(*root.node, demand.read_again, kLevelsToActivation);
    }
  }
  while (true) {
    Roots roots;
    std::copy_if(demand.roots.begin(), demand.roots.end(), std::back_inserter(roots), [](const Root& root) {
      return root.destination || !root.node->is_buffer();
    });
    if (roots.empty()) {
      return;
    }
    if (!policy.compiles(device)) {
      return replay_roots(roots);
    }
    Companions companions = waiting_companions(*roots[0].node);
    for (const NodePtr& companion : demand.companions) {
      offer(companions, companion, *roots[0].node);
    }
    Demand rest = demand;
    rest.roots = roots;
    rest.companions = companions;
    const Roots prerequisites = attempt(rest, roots, policy);
    if (prerequisites.empty()) {
      return;
    }
    force({.roots = prerequisites, .arguments = demand.arguments}, policy);
    for (const Root& prerequisite : prerequisites) {
      if (prerequisite.strides) {
        lay_out(*prerequisite.node, *prerequisite.strides, policy);
      }
    }
  }
}

void force(const NodePtr& node, std::optional<IntArrayRef> strides, const Policy& policy) {
  const Root root{node, strides ? std::optional(Dims(*strides)) : std::nullopt};
  force({.roots = root}, policy);
}

} // namespace eagerlayout
