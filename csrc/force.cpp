#include "torch_headers.h"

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
                          : allocate_storage(store.node->bytes(), region.device));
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
      return run(region, policy);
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
