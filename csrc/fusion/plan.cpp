#include "fusion/plan.h"

#include <ATen/EmptyTensor.h>

#include "base/limits.h"
#include "device/queue.h"
#include "fusion/kernel_graph.h"
#include "fusion/loop_nest.h"
#include "fusion/pairs.h"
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

bool depends_on(const KernelGraph& kernel, int instruction, int input) {
  c10::SmallVector<bool, 64> depends(instruction + 1, false);
  for (int each = input; each <= instruction; ++each) {
    depends[each] = each == input ||
        std::ranges::any_of(kernel.instructions[each].inputs, [&](int before) { return depends[before]; });
  }
  return depends[instruction];
}

void find_donors(FusionPlan& plan, const KernelGraph& kernel, GraphKey& graph) {
  const bool has_one_new_buffer = kernel.stores.size() == 1 && !kernel.stores[0].destination;
  if (kernel.reduces || kernel.piecewise || !(has_one_new_buffer || kernel.performs_pending_writes)) {
    return;
  }
  const auto survivors = kernel.survivors();
  for (Node* node : kernel.computed) {
    if (!kernel.is_stored(node) && !contains(survivors, node)) {
      plan.dying.push_back(graph.number_of(*node));
    }
  }
  for (size_t output = 0; output < kernel.stores.size() && kernel.stores[output].root >= 0; ++output) {
    const Store& store = kernel.stores[output];
    const AxisStrides written = kernel.address_strides(store.access, store.strides);
    for (const Instruction& load : kernel.instructions) {
      if (load.op == Instruction::Op::Load && load.guard < 0 && load.inputs.empty() &&
          load.strides == written && load.offset == load.node->offset && !contains(survivors, load.node) &&
          c10::elementSize(load.node->dtype) == c10::elementSize(store.node->dtype) &&
          std::ranges::count(kernel.instructions, load.node, &Instruction::node) == 1 &&
          depends_on(kernel, store.instruction, &load - kernel.instructions.data())) {
        plan.donors.push_back({graph.number_of(*load.node), output, kernel.readers_of(*load.node)});
      }
    }
  }
}

FusionPlan::Part
make_part(const KernelGraph& kernel, GraphKey& graph, c10::Device device, const Policy& policy) {
  const Tiling& tiling = policy.tiling(device);
  const std::optional<KernelGraph> paired = merge_pair_axes(kernel, tiling);
  const LoopNest loops(paired ? *paired : kernel, tiling);
  FusionPlan::Part part{
      find_kernel_slot(loops.key, device, policy),
      loops.extents,
      {loops.arguments.begin(), loops.arguments.end()},
      {},
      {loops.store_positions.begin(), loops.store_positions.end()}};
  part.inputs.reserve(loops.bindings.size());
  for (const Binding& binding : loops.bindings) {
    part.inputs.push_back({graph.number_of(*binding.node), binding.scalar, binding.type, binding.position});
  }
  return part;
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
  if (kernel.piecewise) {
    const Node& whole = *kernel.piecewise->node;
    for (int64_t start = 0; const NodePtr& piece : whole.inputs) {
      plan->parts.push_back(make_part(kernel.for_piece(*piece, start), graph, device, policy));
      start += piece->sizes[whole.dims];
    }
  } else {
    plan->parts.push_back(make_part(kernel, graph, device, policy));
  }
  for (const Store& store : kernel.stores) {
    Node& node = *store.node;
    const int64_t bytes =
        at::detail::computeStorageNbytes(node.sizes, store.strides, c10::elementSize(node.dtype));
    const int root = store.destination ? store.root : -1;
    plan->outputs.push_back({graph.number_of(node), store.strides, bytes, root});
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

void FusionPlan::Part::bind(const GraphKey& graph, KernelArguments& bound) const {
  bound.words.assign(arguments.begin(), arguments.end());
  for (const Input& input : inputs) {
    const Node& node = graph[input.node];
    if (input.scalar >= 0) {
      bound.words[input.position] += scalar_argument(node.scalars[input.scalar], input.type);
    } else {
      bound.words[input.position] += node.offset * c10::elementSize(node.dtype);
      bound.pointers.push_back({node.storage.unsafeGetStorageImpl(), node.borrowed, input.position});
    }
  }
}

bool FusionPlan::may_overwrite(const Node& buffer, size_t output, const GraphKey& graph) const {
  const auto is_it = [&](const Donor& donor) {
    return &graph[donor.node] == &buffer && donor.output == output && buffer.owners == donor.readers;
  };
  // The plan counted only uses. Any other reference to a dying node would keep it alive, and able to read the
  // donor after the kernel has overwritten it.
  const auto dies = [&](int number) { return graph[number].owners == graph[number].uses; };
  return std::ranges::any_of(donors, is_it) && std::ranges::all_of(dying, dies);
}

c10::Storage FusionPlan::storage_for(size_t output, const GraphKey& graph) const {
  const int64_t bytes = outputs[output].bytes;
  for (const Donor& donor : donors) {
    const Node& buffer = graph[donor.node];
    if (buffer.is_private() && buffer.storage.use_count() == 1 && buffer.storage.resizable() &&
        buffer.offset == 0 && static_cast<int64_t>(buffer.storage.nbytes()) == bytes &&
        reinterpret_cast<uintptr_t>(buffer.storage.data()) % kVectorBytes == 0 &&
        may_overwrite(buffer, output, graph)) {
      return buffer.storage;
    }
  }
  return Queue::of(graph[outputs[output].node].device).allocate(bytes);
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
