#include "torch_headers.h"

#include <ATen/EmptyTensor.h>

#include "folding.h"
#include "force.h"
#include "plan.h"
#include "policy.h"
#include "region.h"
#include "replay.h"
#include "schedule.h"
#include "streams.h"

namespace eagerlayout {
namespace {

using Roots = c10::SmallVector<Root, 4>;

// From a norm's parameter gradient down to the activation's backward.
constexpr int kLevelsSearched = 4;

void write(const Root& root, Node& value) {
  root.destination->copy_(tensor_at(*locate(value), value.sizes));
}

// With no kernels to wait for, each node is simply computed in turn.
void replay_roots(const Roots& roots) {
  ++counters.replays;
  for (const Root& root : roots) {
    replay(*root.node, root.destination ? std::nullopt : root.strides);
  }
  for (const Root& root : roots) {
    if (root.destination) {
      write(root, *root.node);
    }
  }
}

// Stores just what the kernel would, in its layouts, so that later plans are those of a warm step.
void replay_region(const Region& region) {
  ++counters.replays;
  c10::SmallVector<NodePtr, 8> results;
  {
    GraphCopier copier;
    for (const Store& store : region.stores) {
      results.push_back(copier.copy(*store.node));
    }
  }
  for (size_t i = 0; i < results.size(); ++i) {
    const Store& store = region.stores[i];
    if (results[i]->is_buffer()) {
      results[i] = make_copy(results[i]);
    }
    replay(*results[i], store.destination ? std::nullopt : std::optional(store.strides));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    const Store& store = region.stores[i];
    if (store.destination) {
      write({nullptr, std::nullopt, store.destination}, *results[i]);
    } else {
      store.node->become(*results[i]);
    }
  }
}

// The one large input of a ReLU, if the program holds on to it. Autograd saves a ReLU's output, and the
// backward of the batch norm before it reads that input anyway.
Node* held_source_of_relu(const Region& region) {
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
  return source && source->cells > 0 ? source : nullptr;
}

// Swaps stored values below `node` for their expressions in `sources`.
void recompute_from(Node& node, c10::ArrayRef<Node*> sources, int levels) {
  for (NodePtr& input : node.inputs) {
    if (input->source && std::find(sources.begin(), sources.end(), input->source) != sources.end()) {
      input = NodePtr(input->expression);
    } else if (levels > 0) {
      recompute_from(*input, sources, levels - 1);
    }
  }
}

void run(Region& region, const Policy& policy) {
  Schedule schedule(region);
  const Kernel* kernel = find_kernel(schedule.key, region.device, policy);
  if (!kernel) {
    return replay_region(region);
  }
  c10::SmallVector<c10::Storage, 8> outputs;
  for (const Store& store : region.stores) {
    outputs.push_back(
        store.destination ? store.destination->storage()
                          : allocate_storage(
                                at::detail::computeStorageNbytes(
                                    store.node->sizes, store.strides, c10::elementSize(store.node->dtype)),
                                region.device));
  }
  launch(*kernel, schedule, outputs, region.device);
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Store& store = region.stores[i];
    if (!store.destination) {
      store.node->become_buffer(std::move(outputs[i]), store.strides, 0);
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
      recompute_from(*root.node, demand.read_again, kLevelsSearched);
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
    Demand rest = demand;
    rest.roots = roots;
    Region region(rest);
    if (region.prerequisites.empty()) {
      Node* source = held_source_of_relu(region);
      NodePtr expression = source ? make_twin(*region.stores[0].node) : NodePtr();
      run(region, policy);
      if (source && source->cells > 0) {
        region.stores[0].node->remember(std::move(expression), *source);
      }
      return;
    }
    if (region.unplannable) {
      return replay_roots(roots);
    }
    force({.roots = region.prerequisites, .arguments = demand.arguments}, policy);
    for (const Root& prerequisite : region.prerequisites) {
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
