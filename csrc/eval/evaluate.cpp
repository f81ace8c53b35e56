#include "eval/evaluate.h"

#include "base/state.h"
#include "base/tensors.h"
#include "device/kernel.h"
#include "device/kernel_cache.h"
#include "device/queue.h"
#include "device/streams.h"
#include "eval/aten_fallback.h"
#include "eval/extern_calls.h"
#include "fusion/graph_key.h"
#include "fusion/plan.h"
#include "fusion/siblings.h"
#include "ir/pending_writes.h"
#include "ir/stream_uses.h"
#include "ir/weight_cache.h"
#include "ir/write_barrier.h"

namespace eagerlayout {
namespace {

using Roots = c10::SmallVector<Root, 6>;
using Moved = c10::SmallVector<const Node*, 2>;

// The graph depth from a norm's parameter gradient down to the activation's backward.
constexpr int kLevelsToActivation = 4;

void report_replay(c10::ArrayRef<Root> roots, const char* reason) {
  if (process.reporting) {
    int64_t bytes = 0;
    for (const Root& root : roots) {
      bytes += root.node->bytes();
    }
    report("replay", reason, bytes);
  }
}

// Writes a root's value, which is in memory, to its destination.
void write(const Root& root, Node& value, const Demand& demand) {
  const Operand& destination = *root.destination;
  Queue& queue = Queue::of(value.device);
  if (destination.borrowed) {
    queue.wait_for(destination.borrowed->last_use, "a queued command's input is about to change");
    note_use(*destination.borrowed, value.lane, /*is_written=*/true);
  }
  const at::Tensor source = tensor_at(*locate(value), value.sizes), target = to_tensor(destination);
  const at::Tensor index = root.index ? evaluate_copy(*root.index).expand(value.sizes) : at::Tensor();
  queue.issue(
      LibraryCall{[&] { root.index ? target.scatter_add_(root.dim, index, source) : target.copy_(source); }});
  if (demand.are_pending_writes) {
    finish_write(*destination.borrowed);
  }
}

// For roots that will never get a kernel: ATen computes and stores each node in turn.
void run_roots_with_aten(const Demand& demand) {
  ++counters.replays;
  for (AtenFallback aten; const Root& root : demand.roots) {
    aten.store(*root.node, root.destination ? std::nullopt : root.strides);
  }
  for (const Root& root : demand.roots) {
    if (demand.are_pending_writes) {
      snapshot_readers(*root.destination->borrowed, [](const Node&) { return true; });
    }
    if (root.destination) {
      write(root, *root.node, demand);
    }
  }
}

// For a plan whose kernel is not ready. Stores only what the kernel would, in the same layouts, so that later
// fusion plans are the same as once every kernel is compiled.
void run_plan_with_aten(const FusionPlan& plan, const GraphKey& graph, const Demand& demand) {
  ++counters.replays;
  // Storing one output drops the expressions that kept the others alive.
  c10::SmallVector<NodePtr, 8> stored, results;
  {
    GraphCopier copier;
    for (const FusionPlan::Output& output : plan.outputs) {
      results.push_back(copier.copy(*stored.emplace_back(&graph[output.node])));
    }
  }
  AtenFallback aten;
  for (size_t i = 0; i < results.size(); ++i) {
    const FusionPlan::Output& output = plan.outputs[i];
    if (results[i]->is_buffer()) {
      results[i] = make_copy(results[i]);
    }
    aten.store(*results[i], output.root >= 0 ? std::nullopt : std::optional(output.strides));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (const int root = plan.outputs[i].root; root >= 0) {
      write(demand.roots[root], *results[i], demand);
    } else {
      stored[i]->become(*results[i]);
    }
  }
}

// Gives a private copy to each node that would still read what a pending write overwrites. Returns whether
// the graph has changed, by that or by finishing the batch, whose launches may hold the only other uses.
bool clear_destinations(const FusionPlan& plan, const GraphKey& graph, const Demand& demand, Batch& batch) {
  for (size_t output = 0; output < demand.roots.size(); ++output) {
    BorrowedStorage& overwritten = *demand.roots[output].destination->borrowed;
    const Operand& destination = *demand.roots[output].destination;
    const auto outlives_write = [&](const Node& reader) {
      return reader.offset != destination.offset || !plan.may_overwrite(reader, output, graph);
    };
    if (std::ranges::any_of(
            overwritten.readers, [&](const Node* reader) { return outlives_write(*reader); })) {
      if (!batch.finish()) {
        snapshot_readers(overwritten, outlives_write);
      }
      return true;
    }
  }
  return false;
}

void run(
    const FusionPlan& plan,
    const GraphKey& graph,
    const Demand& demand,
    bool has_kernels,
    const Policy& policy,
    Batch& batch) {
  for (int number : plan.computed) {
    ++graph[number].times_computed;
  }
  // A kept cast of a value that this kernel reads is unlikely to be asked for again: see Memo::stored_cast.
  for (Node* node : graph.nodes()) {
    node->stored_cast.reset();
  }
  // Autograd saves a ReLU's output, but the backward of the batch norm before it reads the norm's input
  // (`source`) anyway. Keep the ReLU's expression, so that backward can recompute it instead of reading it.
  Node* source = plan.relu_source >= 0 ? &graph[plan.relu_source] : nullptr;
  Node& first = graph[plan.outputs[0].node];
  NodePtr expression = source && source->holders > 0 ? make_twin(first) : NodePtr();
  if (has_kernels) {
    batch.add(plan, graph, demand, policy);
  } else {
    report_replay(
        demand.roots,
        plan.parts[0].slot->is_final ? "it has no kernel that runs here" : "its kernel is still compiling");
    run_plan_with_aten(plan, graph, demand);
  }
  if (expression || policy.backend(first.device) != Backend::Triton) {
    batch.finish();
  }
  if (expression && source->holders > 0) {
    first.remember_pending_form(std::move(expression), *source);
  }
}

// Computes the roots with one kernel, and returns nothing. Or else returns the nodes that must be stored
// first, if any, before another attempt.
std::optional<Roots> attempt(const Demand& demand, const Policy& policy, Batch& batch) {
  GraphKey graph(demand, policy);
  if (batch.must_finish_before(graph, policy)) {
    batch.finish();
    return Roots();
  }
  const std::shared_ptr<const FusionPlan> plan = find_plan(graph, demand, policy);
  bool has_kernels = plan->prerequisites.empty();
  for (const FusionPlan::Part& part : plan->parts) {
    has_kernels &= kernel_of(part.slot, policy) != nullptr;
  }
  if ((!has_kernels || batch.must_finish_before(*plan, graph, demand)) && batch.finish()) {
    return Roots();
  }
  if (plan->unplannable) {
    report_replay(demand.roots, "no kernel can compute it");
    run_roots_with_aten(demand);
    return std::nullopt;
  }
  Roots prerequisites;
  for (const FusionPlan::Prerequisite& each : plan->prerequisites) {
    prerequisites.push_back({NodePtr(&graph[each.node]), each.strides});
  }
  if (!prerequisites.empty() ||
      (demand.are_pending_writes && clear_destinations(*plan, graph, demand, batch))) {
    return prerequisites;
  }
  run(*plan, graph, demand, has_kernels, policy, batch);
  return std::nullopt;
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

// Moves a buffer node's data to the memory of its stored `copy`.
void move_to(Node& node, const Node& copy) {
  if (node.borrowed) {
    forget_weights_made_from(node);
    stop_borrowing(node);
  }
  node.become(copy);
}

// At or below `node`, makes each view of `base` that was taken in the layout of `copy` a view of that.
void redirect_views(Node& node, const Node& base, const NodePtr& copy, uint64_t walk) {
  if (std::exchange(node.numbered_in, walk) == walk) {
    return;
  }
  for (Use& input : node.inputs) {
    if (input.get() != &base) {
      redirect_views(*input, base, copy, walk);
    } else if (node.kind == Node::Kind::View && same_layout(base.sizes, node.base_strides, copy->strides)) {
      input = copy;
    }
  }
}

// Gives a buffer node the layout that a view below the roots needs. Two views may each need another layout,
// and would move it back and forth for ever. So a buffer that has `moved` stays, and the view gets a copy.
void lay_out(Node& node, IntArrayRef strides, const Roots& roots, Moved& moved, const Policy& policy) {
  const NodePtr copy = make_copy(NodePtr(&node));
  evaluate(copy, strides, policy);
  if (!contains(moved, &node)) {
    moved.push_back(&node);
    return move_to(node, *copy);
  }
  const uint64_t walk = begin_walk();
  for (const Root& root : roots) {
    redirect_views(*root.node, node, copy, walk);
    if (root.index) {
      redirect_views(*root.index, node, copy, walk);
    }
  }
}

} // namespace

void evaluate(const Demand& demand, const Policy& policy, Batch& batch) {
  const c10::Device device = demand.roots[0].node->device;
  const QueueScope on_queue(demand.roots[0].node->lane);
  // The kernel would otherwise compute their values a second time.
  if (pending_writes.any() && !pending_writes.are_being_performed &&
      std::ranges::any_of(demand.roots, [](const Root& root) { return root.node->awaits_write; })) {
    batch.finish();
    perform_pending_writes();
  }
  // Count each root as a use: one may lie below another, and an extern op must not absorb it.
  c10::SmallVector<Use, 6> wanted;
  for (const Root& root : demand.roots) {
    wanted.emplace_back(root.node);
  }
  for (const Root& root : demand.roots) {
    if (root.node->awaits_extern) {
      batch.finish();
      run_extern_calls(*root.node, policy);
    }
  }
  if (!demand.read_again.empty() && !demand.read_again[0]->derived.empty()) {
    for (const Root& root : demand.roots) {
      recompute_from(*root.node, demand.read_again, kLevelsToActivation);
    }
  }
  Moved moved;
  while (true) {
    Roots roots;
    std::copy_if(demand.roots.begin(), demand.roots.end(), std::back_inserter(roots), [](const Root& root) {
      return root.destination || !root.node->is_buffer();
    });
    if (roots.empty()) {
      return;
    }
    Demand rest = demand;
    rest.roots = roots;
    if (!policy.compiles(device)) {
      batch.finish();
      report_replay(roots, "no kernels are compiled for this device");
      return run_roots_with_aten(rest);
    }
    Siblings siblings = waiting_siblings(*roots[0].node);
    for (const NodePtr& sibling : demand.siblings) {
      offer(siblings, sibling, *roots[0].node);
    }
    rest.siblings = siblings;
    const std::optional<Roots> prerequisites = attempt(rest, policy, batch);
    if (!prerequisites) {
      return;
    }
    if (!prerequisites->empty()) {
      evaluate({.roots = *prerequisites, .arguments = demand.arguments}, policy);
    }
    for (const Root& prerequisite : *prerequisites) {
      Node& node = *prerequisite.node;
      if (prerequisite.strides && !same_layout(node.sizes, node.strides, *prerequisite.strides)) {
        lay_out(node, *prerequisite.strides, roots, moved, policy);
      }
    }
  }
}

void evaluate(const Demand& demand, const Policy& policy) {
  Batch batch;
  evaluate(demand, policy, batch);
  batch.finish();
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
