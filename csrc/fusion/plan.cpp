#include "fusion/plan.h"

#include <ATen/EmptyTensor.h>

#include "base/limits.h"
#include "device/queue.h"
#include "fusion/kernel_graph.h"
#include "fusion/loop_nest.h"
#include "fusion/region.h"

namespace eagerlayout {
namespace {

struct FusionPlans {
  KeyMap<std::shared_ptr<const FusionPlan>> by_graph;
};

Node* source_of_relu(const KernelGraph& kernel) {
  const Store& root = kernel.stores[0];
  const Node& node = *root.node;
  if (kernel.reduces || kernel.stores.size() > 1 || root.destination || node.kind != Node::Kind::Pointwise ||
      node.primitive->role != Primitive::Role::Relu) {
    return nullptr;
  }
  // An input with at most this fraction of the elements, such as a per-channel vector, adds little traffic.
  constexpr int64_t kSmallFraction = 8;
  Node* source = nullptr;
  for (const Instruction& instruction : kernel.instructions) {
    if (instruction.op == Instruction::Op::Load && kSmallFraction * instruction.node->numel > node.numel &&
        std::exchange(source, instruction.node)) {
      return nullptr;
    }
  }
  return source;
}

void find_donors(FusionPlan& plan, const KernelGraph& kernel, GraphKey& graph) {
  const Store& root = kernel.stores[0];
  if (kernel.reduces || kernel.stores.size() > 1 || root.destination) {
    return;
  }
  const auto survivors = kernel.survivors();
  for (Node* node : kernel.computed) {
    if (node != root.node.get() && !contains(survivors, node)) {
      plan.dying.push_back(graph.number_of(*node));
    }
  }
  const AxisStrides written = kernel.address_strides(root.access, root.strides);
  for (const Instruction& load : kernel.instructions) {
    if (load.op == Instruction::Op::Load && load.guard < 0 && load.strides == written &&
        load.offset == load.node->offset && !contains(survivors, load.node) &&
        c10::elementSize(load.node->dtype) == c10::elementSize(root.node->dtype) &&
        std::ranges::count(kernel.instructions, load.node, &Instruction::node) == 1) {
      plan.donors.push_back({graph.number_of(*load.node), kernel.readers_of(*load.node)});
    }
  }
}

std::shared_ptr<const FusionPlan> make_plan(GraphKey& graph, const Demand& demand, const Policy& policy) {
  const c10::Device device = demand.roots[0].node->device;
  const Region region = plan_region(demand, policy.tiling(device));
  const KernelGraph& kernel = region.kernel;
  auto plan = std::make_shared<FusionPlan>();
  plan->unplannable = region.unplannable;
  for (const Root& root : region.prerequisites) {
    plan->prerequisites.push_back({graph.number_of(*root.node), root.strides});
  }
  if (!plan->prerequisites.empty()) {
    return plan;
  }
  const LoopNest loops(kernel, policy.tiling(device));
  plan->slot = find_kernel_slot(loops.key, device, policy);
  plan->extents = loops.extents;
  plan->arguments.assign(loops.arguments.begin(), loops.arguments.end());
  plan->inputs.reserve(loops.bindings.size());
  for (const Binding& binding : loops.bindings) {
    plan->inputs.push_back({graph.number_of(*binding.node), binding.scalar, binding.type, binding.position});
  }
  for (size_t i = 0; i < kernel.stores.size(); ++i) {
    const Store& store = kernel.stores[i];
    Node& node = *store.node;
    const int64_t bytes =
        at::detail::computeStorageNbytes(node.sizes, store.strides, c10::elementSize(node.dtype));
    const int root = store.destination ? store.root : -1;
    plan->outputs.push_back({graph.number_of(node), store.strides, bytes, root, loops.store_positions[i]});
  }
  plan->computed.reserve(kernel.computed.size());
  for (Node* node : kernel.computed) {
    plan->computed.push_back(graph.number_of(*node));
  }
  if (Node* source = source_of_relu(kernel)) {
    plan->relu_source = graph.number_of(*source);
  }
  find_donors(*plan, kernel, graph);
  return plan;
}

} // namespace

KernelArguments FusionPlan::bind(const GraphKey& graph) const {
  KernelArguments bound{{arguments.begin(), arguments.end()}};
  for (const Input& input : inputs) {
    const Node& node = graph[input.node];
    if (input.scalar >= 0) {
      bound.words[input.position] += scalar_argument(node.scalars[input.scalar], input.type);
    } else {
      bound.words[input.position] += node.offset * c10::elementSize(node.dtype);
      bound.pointers.push_back({node.storage.unsafeGetStorageImpl(), node.borrowed, input.position});
    }
  }
  return bound;
}

c10::Storage FusionPlan::storage_for(const Output& output, const GraphKey& graph) const {
  // The plan counted only uses. Any other reference to a dying node would keep it alive, and able to read the
  // donor after the kernel has overwritten it.
  const auto dies = [&](int number) { return graph[number].owners == graph[number].uses; };
  for (const Donor& donor : donors) {
    Node& buffer = graph[donor.node];
    if (buffer.owners == donor.readers && buffer.is_private() && buffer.storage.use_count() == 1 &&
        buffer.storage.resizable() && buffer.offset == 0 &&
        static_cast<int64_t>(buffer.storage.nbytes()) == output.bytes &&
        reinterpret_cast<uintptr_t>(buffer.storage.data()) % kVectorBytes == 0 &&
        std::ranges::all_of(dying, dies)) {
      return buffer.storage;
    }
  }
  return Queue::of(graph[output.node].device).allocate(output.bytes);
}

std::shared_ptr<const FusionPlan> find_plan(GraphKey& graph, const Demand& demand, const Policy& policy) {
  auto& plans = immortal<FusionPlans>().by_graph;
  const IntArrayRef key(graph.key);
  if (key.empty()) {
    return make_plan(graph, demand, policy);
  }
  if (const auto* found = plans.find(key)) {
    return *found;
  }
  return plans.remember(key, make_plan(graph, demand, policy), limits.exact_shapes);
}

} // namespace eagerlayout
