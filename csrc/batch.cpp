#include "torch_headers.h"

#include "batch.h"
#include "task.h"

namespace eagerlayout {

std::optional<Launch> plan_launch(const NodePtr& value, const at::Tensor& destination, const Policy& policy) {
  const Root root{value, std::nullopt, &destination};
  const Demand demand{.roots = root};
  Graph graph(demand, policy);
  const std::shared_ptr<const Task> task = find_task(graph, demand, policy);
  if (!task->prerequisites.empty() || task->outputs.size() != 1) {
    return std::nullopt;
  }
  // A reduction may need the workspace, which serves one launch at a time.
  if (const auto kind = static_cast<Schedule::Kind>(task->plan->key[0]);
      kind != Schedule::Kind::Flat && kind != Schedule::Kind::Tiled) {
    return std::nullopt;
  }
  Arguments arguments = task->bind(graph);
  arguments[task->outputs[0].slot] = address_of(destination);
  return Launch{task->plan, task->extents, {arguments.begin(), arguments.end()}};
}

Batch::Batch(std::vector<Launch> launches, const Policy& policy) : launches_(std::move(launches)) {
  const Plan& single = *launches_[0].plan;
  Key key{static_cast<int64_t>(Schedule::Kind::Batch)};
  key.append(single.key.begin(), single.key.end());
  plan_ = find_plan(key, single.device, policy);
}

void Batch::upload_table(const Kernel& kernel) {
  std::vector<int64_t> words;
  std::vector<int32_t> owners;
  for (int32_t row = 0; const Launch& each : launches_) {
    Arguments arguments(each.arguments.begin(), each.arguments.end());
    const auto [across, down] = choose_grid(kernel, each.extents, arguments, plan_->device);
    words.insert(words.end(), {std::ssize(owners), across});
    words.insert(words.end(), arguments.begin(), arguments.end());
    owners.insert(owners.end(), across * down, row++);
  }
  programs_ = std::ssize(owners);
  owners_offset_ = std::ssize(words) * sizeof(int64_t);
  words.resize(words.size() + divide_up(programs_, 2));
  std::memcpy(words.data() + owners_offset_ / sizeof(int64_t), owners.data(), programs_ * sizeof(int32_t));
  // CUDA has read pageable memory by the time that the copy returns.
  table_ = at::empty(std::ssize(words), at::dtype(at::kLong).device(plan_->device))
               .copy_(at::from_blob(words.data(), std::ssize(words), at::kLong), /*non_blocking=*/true);
}

bool Batch::run(const Policy& policy) {
  const Kernel* kernel = kernel_of(plan_, policy);
  if (!kernel) {
    return false;
  }
  if (!table_.defined()) {
    upload_table(*kernel);
  }
  Arguments arguments{address_of(table_), address_of(table_) + owners_offset_};
  launch_grid(*kernel, {programs_, 1}, arguments, plan_->device);
  if (reporting) {
    report("fusion", kernel->name, 0);
  }
  return true;
}

} // namespace eagerlayout
