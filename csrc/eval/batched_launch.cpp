#include "eval/batched_launch.h"

#include "base/key_map.h"
#include "base/state.h"
#include "base/tensors.h"
#include "device/grid.h"
#include "device/queue.h"
#include "eval/kernel_launch.h"
#include "fusion/demand.h"
#include "fusion/graph_key.h"
#include "fusion/plan.h"

namespace eagerlayout {

std::optional<Launch> plan_launch(const NodePtr& value, const at::Tensor& destination, const Policy& policy) {
  const Root root{value, std::nullopt, &destination, /*is_private=*/true};
  const Demand demand{.roots = root};
  GraphKey graph(demand, policy);
  const std::shared_ptr<const FusionPlan> plan = find_plan(graph, demand, policy);
  if (!plan->prerequisites.empty() || plan->outputs.size() != 1) {
    return std::nullopt;
  }
  // A reduction may need the workspace, which serves one launch at a time.
  if (const auto kind = static_cast<KernelKind>(plan->slot->key[0]);
      kind != KernelKind::Flat && kind != KernelKind::Tiled) {
    return std::nullopt;
  }
  KernelArguments arguments = plan->bind(graph);
  resolve_pointers(arguments, value->device);
  arguments.words[plan->outputs[0].position] = address_of(destination);
  return Launch{plan->slot, plan->extents, {arguments.words.begin(), arguments.words.end()}};
}

BatchedLaunch::BatchedLaunch(std::vector<Launch> launches, const Policy& policy)
    : launches_(std::move(launches)) {
  const KernelSlot& single = *launches_[0].slot;
  Key key{static_cast<int64_t>(KernelKind::Batch)};
  key.append(single.key.begin(), single.key.end());
  slot_ = find_kernel_slot(key, single.device, policy);
}

void BatchedLaunch::upload_table(const Kernel& kernel) {
  std::vector<int64_t> words;
  std::vector<int32_t> owners;
  for (int32_t row = 0; const Launch& each : launches_) {
    Arguments arguments(each.arguments.begin(), each.arguments.end());
    const auto [across, down] = choose_grid(kernel, each.extents, arguments, slot_->device);
    words.insert(words.end(), {std::ssize(owners), across});
    words.insert(words.end(), arguments.begin(), arguments.end());
    owners.insert(owners.end(), across * down, row++);
  }
  thread_blocks_ = std::ssize(owners);
  owners_offset_ = std::ssize(words) * sizeof(int64_t);
  words.resize(words.size() + divide_up(thread_blocks_, 2));
  std::memcpy(
      words.data() + owners_offset_ / sizeof(int64_t), owners.data(), thread_blocks_ * sizeof(int32_t));
  // `words` may die on return: CUDA has read pageable memory by the time that even a non-blocking copy
  // returns.
  const at::Tensor on_host = at::from_blob(words.data(), std::ssize(words), at::kLong);
  table_ = Queue::of(slot_->device).issue(LibraryCall{[&] {
    return at::empty(on_host.sizes(), at::dtype(at::kLong).device(slot_->device))
        .copy_(on_host, /*non_blocking=*/true);
  }});
}

bool BatchedLaunch::run(const Policy& policy) {
  const Kernel* kernel = kernel_of(slot_, policy);
  if (!kernel) {
    return false;
  }
  if (!table_.defined()) {
    upload_table(*kernel);
  }
  Arguments arguments{address_of(table_), address_of(table_) + owners_offset_};
  note_launch(*kernel, arguments);
  const ProfiledRange range(kernel->name);
  // A queued command would have to take each of the table's operands on loan.
  Queue& queue = Queue::of(slot_->device);
  queue.wait_for_all("cached weights were refreshed");
  queue.issue(*kernel, {thread_blocks_, 1}, arguments);
  if (process.reporting) {
    report("fusion", kernel->name, 0);
  }
  return true;
}

} // namespace eagerlayout
