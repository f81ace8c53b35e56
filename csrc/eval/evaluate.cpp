#include "eval/evaluate.h"

#include "base/state.h"
#include "base/tensors.h"
#include "device/kernel.h"
#include "device/kernel_cache.h"
#include "device/queue.h"
#include "device/streams.h"
#include "eval/aten_fallback.h"
#include "eval/extern_calls.h"
#include "eval/kernel_launch.h"
#include "fusion/graph_key.h"
#include "fusion/plan.h"
#include "fusion/siblings.h"
#include "ir/weight_cache.h"
#include "ir/write_barrier.h"

namespace eagerlayout {
namespace {

using Roots = c10::SmallVector<Root, 6>;

// The graph depth from a norm's parameter gradient down to the activation's backward.
constexpr int kLevelsToActivation = 4;

void write(const at::Tensor& destination, Node& value) {
  const at::Tensor source = tensor_at(*locate(value), value.sizes);
  Queue::of(value.device).resolve(*destination.storage().unsafeGetStorageImpl());
  Queue::of(value.device).issue(LibraryCall{[&] { destination.copy_(source); }});
}

void report_replay(const Roots& roots, const char* reason) {
  if (process.reporting) {
    int64_t bytes = 0;
    for (const Root& root : roots) {
      bytes += root.node->bytes();
    }
    report("replay", reason, bytes);
  }
}

// For roots that will never get a kernel: ATen computes and stores each node in turn.
void run_roots_with_aten(const Roots& roots) {
  ++counters.replays;
  for (const Root& root : roots) {
    compute_with_aten(*root.node, root.destination ? std::nullopt : root.strides);
  }
  for (const Root& root : roots) {
    if (root.destination) {
      write(*root.destination, *root.node);
    }
  }
}

// For a plan whose kernel is not ready. Stores only what the kernel would, in the same layouts, so that later
// fusion plans are the same as once every kernel is compiled.
void run_plan_with_aten(const FusionPlan& plan, const Roots& roots, c10::ArrayRef<NodePtr> stored) {
  ++counters.replays;
  c10::SmallVector<NodePtr, 8> results;
  {
    GraphCopier copier;
    for (const NodePtr& node : stored) {
      results.push_back(copier.copy(*node));
    }
  }
  for (size_t i = 0; i < results.size(); ++i) {
    const FusionPlan::Output& output = plan.outputs[i];
    if (results[i]->is_buffer()) {
      results[i] = make_copy(results[i]);
    }
    compute_with_aten(*results[i], output.root >= 0 ? std::nullopt : std::optional(output.strides));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (const int root = plan.outputs[i].root; root >= 0) {
      write(*roots[root].destination, *results[i]);
    } else {
      stored[i]->become(*results[i]);
    }
  }
}

void add_destination(KernelArguments& arguments, size_t position, const Root& root) {
  const at::Tensor& tensor = *root.destination;
  arguments.words[position] = tensor.storage_offset() * tensor.itemsize();
  arguments.pointers.push_back(
      {.storage = tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl(),
       .borrowed = root.is_private ? nullptr : &borrowed_storage_of(tensor),
       .position = position,
       .is_written = true,
       .destination = &tensor});
}

void launch_plan(
    const FusionPlan& plan,
    const Kernel& kernel,
    const GraphKey& graph,
    const Roots& roots,
    const Policy& policy) {
  const c10::Device device = roots[0].node->device;
  KernelArguments arguments = plan.bind(graph);
  c10::SmallVector<c10::Storage, 8> buffers(plan.outputs.size());
  int64_t bytes = 0;
  for (size_t i = 0; i < buffers.size(); ++i) {
    const FusionPlan::Output& output = plan.outputs[i];
    if (output.root < 0) {
      buffers[i] = plan.storage_for(output, graph);
      arguments.pointers.push_back({buffers[i].unsafeGetStorageImpl(), nullptr, output.position, true});
    } else {
      add_destination(arguments, output.position, roots[output.root]);
    }
    bytes += output.bytes;
  }
  launch(kernel, plan.extents, arguments, device, policy);
  if (process.reporting) {
    report("fusion", kernel.name, bytes);
  }
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (buffers[i]) {
      graph[plan.outputs[i].node].become_buffer(std::move(buffers[i]), plan.outputs[i].strides, 0);
    }
  }
}

void run(const FusionPlan& plan, const GraphKey& graph, const Roots& roots, const Policy& policy) {
  // Storing one output drops the expressions that kept the others alive.
  c10::SmallVector<NodePtr, 8> stored;
  for (const FusionPlan::Output& output : plan.outputs) {
    stored.push_back(NodePtr(&graph[output.node]));
  }
  for (int number : plan.computed) {
    ++graph[number].times_computed;
  }
  // Autograd saves a ReLU's output, but the backward of the batch norm before it reads the norm's input
  // (`source`) anyway. Keep the ReLU's expression, so that backward can recompute it instead of reading it.
  Node* source = plan.relu_source >= 0 ? &graph[plan.relu_source] : nullptr;
  NodePtr expression = source && source->holders > 0 ? make_twin(*stored[0]) : NodePtr();
  if (const Kernel* kernel = kernel_of(plan.slot, policy)) {
    launch_plan(plan, *kernel, graph, roots, policy);
  } else {
    report_replay(
        roots, plan.slot->is_final ? "it has no kernel that runs here" : "its kernel is still compiling");
    run_plan_with_aten(plan, roots, stored);
  }
  if (expression && source->holders > 0) {
    stored[0]->remember_pending_form(std::move(expression), *source);
  }
}

// Computes the roots with one kernel, or else returns the nodes that must be stored first.
Roots attempt(const Demand& demand, const Roots& roots, const Policy& policy) {
  GraphKey graph(demand, policy);
  const std::shared_ptr<const FusionPlan> plan = find_plan(graph, demand, policy);
  Roots prerequisites;
  if (plan->prerequisites.empty()) {
    run(*plan, graph, roots, policy);
  } else if (plan->unplannable) {
    report_replay(roots, "no kernel can compute it");
    run_roots_with_aten(roots);
  } else {
    for (const FusionPlan::Prerequisite& each : plan->prerequisites) {
      prerequisites.push_back({NodePtr(&graph[each.node]), each.strides});
    }
  }
  return prerequisites;
}

// Rematerialisation: below `node`, replaces each buffer that can be recomputed from one of `sources` by its
// pending form.
void recompute_from(Node& node, c10::ArrayRef<Node*> sources, int levels) {
  for (Use& input : node.inputs) {
    if (input->source && contains(sources, input->source)) {
      input = input->pending_form;
    } else if (levels > 0) {
      recompute_from(*input, sources, levels - 1);
    }
  }
}

// Moves a buffer node's data into new memory with `strides`, unless it has that layout already.
void lay_out(Node& node, IntArrayRef strides, const Policy& policy) {
  if (same_layout(node.sizes, node.strides, strides)) {
    return;
  }
  const NodePtr copy = make_copy(NodePtr(&node));
  evaluate(copy, strides, policy);
  if (node.borrowed) {
    forget_weights_made_from(node);
    stop_borrowing(node);
  }
  node.become(*copy);
}

} // namespace

void evaluate(const Demand& demand, const Policy& policy) {
  const c10::Device device = demand.roots[0].node->device;
  QueueScope on_queue(device);
  // Count each root as a use: one may lie below another, and an extern op must not absorb it.
  c10::SmallVector<Use, 6> wanted;
  for (const Root& root : demand.roots) {
    wanted.emplace_back(root.node);
  }
  for (const Root& root : demand.roots) {
    run_extern_calls(*root.node, policy);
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
      report_replay(roots, "no kernels are compiled for this device");
      return run_roots_with_aten(roots);
    }
    Siblings siblings = waiting_siblings(*roots[0].node);
    for (const NodePtr& sibling : demand.siblings) {
      offer(siblings, sibling, *roots[0].node);
    }
    Demand rest = demand;
    rest.roots = roots;
    rest.siblings = siblings;
    const Roots prerequisites = attempt(rest, roots, policy);
    if (prerequisites.empty()) {
      return;
    }
    evaluate({.roots = prerequisites, .arguments = demand.arguments}, policy);
    for (const Root& prerequisite : prerequisites) {
      if (prerequisite.strides) {
        lay_out(*prerequisite.node, *prerequisite.strides, policy);
      }
    }
  }
}

void evaluate(const NodePtr& node, std::optional<IntArrayRef> strides, const Policy& policy) {
  const Root root{node, strides ? std::optional(Dims(*strides)) : std::nullopt};
  evaluate({.roots = root}, policy);
}

std::optional<Location> locate_as(Node& node, IntArrayRef strides) {
  std::optional<Location> location = locate(node);
  if (!location || !same_layout(node.sizes, location->strides, strides)) {
    return std::nullopt;
  }
  location->strides = Dims(strides);
  return location;
}

NodePtr stored_as(const NodePtr& node, IntArrayRef strides, const Policy& policy) {
  if (!locate_as(*node, strides) && !node->is_buffer()) {
    evaluate(node, strides, policy);
  }
  return locate_as(*node, strides) ? node : stored_as(make_copy(node), strides, policy);
}

Operand read_node_as(const NodePtr& node, IntArrayRef strides, const Policy& policy) {
  return operand_at(*locate_as(*stored_as(node, strides, policy), strides), node->sizes);
}

} // namespace eagerlayout
