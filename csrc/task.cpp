#include "torch_headers.h"

#include <ATen/EmptyTensor.h>

#include "buffers.h"
#include "task.h"

namespace eagerlayout {
namespace {

struct Tasks {
  KeyMap<std::shared_ptr<const Task>> by_graph;
};

Node* source_of_relu(const Region& region) {
  const Store& root = region.stores[0];
  const Node& node = *root.node;
  if (region.reduces || region.stores.size() > 1 || root.destination || node.kind != Node::Kind::Pointwise ||
      node.primitive->role != Primitive::Role::Relu) {
    return nullptr;
  }
  Node* source = nullptr;
  for (const Value& value : region.values) {
    if (value.op == Value::Op::Load && 8 * value.node->numel > node.numel &&
        std::exchange(source, value.node)) {
      return nullptr;
    }
  }
  return source;
}

void find_donors(Task& task, const Region& region, Graph& graph) {
  const Store& root = region.stores[0];
  if (region.reduces || region.stores.size() > 1 || root.destination) {
    return;
  }
  const auto survivors = region.survivors();
  const AxisStrides written = region.address_strides(root.access, root.strides);
  for (const Value& load : region.values) {
    if (load.op == Value::Op::Load && load.guard < 0 && load.strides == written &&
        load.offset == load.node->offset && !contains(survivors, load.node) &&
        c10::elementSize(load.node->dtype) == c10::elementSize(root.node->dtype) &&
        std::ranges::count(region.values, load.node, &Value::node) == 1) {
      task.donors.push_back({graph.number_of(*load.node), region.readers_of(*load.node)});
    }
  }
}

std::shared_ptr<const Task> make_task(Graph& graph, const Demand& demand, const Policy& policy) {
  const Region region = Region::of(demand);
  auto task = std::make_shared<Task>();
  task->unplannable = region.unplannable;
  for (const Root& root : region.prerequisites) {
    task->prerequisites.push_back({graph.number_of(*root.node), root.strides});
  }
  if (!task->prerequisites.empty()) {
    return task;
  }
  const Schedule schedule(region);
  task->plan = find_plan(schedule.key, region.device, policy);
  task->extents = schedule.extents;
  task->arguments.assign(schedule.arguments.begin(), schedule.arguments.end());
  task->inputs.reserve(schedule.bindings.size());
  for (const Binding& binding : schedule.bindings) {
    task->inputs.push_back({graph.number_of(*binding.node), binding.scalar, binding.type, binding.slot});
  }
  for (size_t i = 0; i < region.stores.size(); ++i) {
    const Store& store = region.stores[i];
    Node& node = *store.node;
    const int64_t bytes =
        at::detail::computeStorageNbytes(node.sizes, store.strides, c10::elementSize(node.dtype));
    const int root = store.destination ? store.root : -1;
    task->outputs.push_back({graph.number_of(node), store.strides, bytes, root, schedule.store_slots[i]});
  }
  task->computed.reserve(region.computed.size());
  for (Node* node : region.computed) {
    task->computed.push_back(graph.number_of(*node));
  }
  if (Node* source = source_of_relu(region)) {
    task->relu_source = graph.number_of(*source);
  }
  find_donors(*task, region, graph);
  return task;
}

} // namespace

Arguments Task::bind(const Graph& graph) const {
  Arguments bound(arguments.begin(), arguments.end());
  for (const Input& input : inputs) {
    const Node& node = graph[input.node];
    bound[input.slot] += input.scalar >= 0
        ? scalar_argument(node.scalars[input.scalar], input.type)
        : reinterpret_cast<int64_t>(node.storage.data()) + node.offset * c10::elementSize(node.dtype);
  }
  return bound;
}

c10::Storage Task::storage_for(const Output& output, const Graph& graph) const {
  for (const Donor& donor : donors) {
    Node& buffer = graph[donor.node];
    if (buffer.owners == donor.readers && buffer.is_private() && buffer.storage.use_count() == 1 &&
        buffer.storage.resizable() && buffer.offset == 0 &&
        static_cast<int64_t>(buffer.storage.nbytes()) == output.bytes &&
        reinterpret_cast<uintptr_t>(buffer.storage.data()) % kVectorBytes == 0) {
      return buffer.storage;
    }
  }
  return allocate_buffer(output.bytes, graph[output.node].device);
}

std::shared_ptr<const Task> find_task(Graph& graph, const Demand& demand, const Policy& policy) {
  auto& tasks = immortal<Tasks>().by_graph;
  const IntArrayRef key(graph.key);
  if (key.empty()) {
    return make_task(graph, demand, policy);
  }
  if (const auto* found = tasks.find(key)) {
    return *found;
  }
  return tasks.remember(key, make_task(graph, demand, policy), limits.exact_shapes);
}

} // namespace eagerlayout
