#include "torch_headers.h"

#include "driver.h"
#include "plan.h"
#include "policy.h"

namespace eagerlayout {
namespace {

// Split reductions meet in a workspace: a counter for each x block, which the kernel leaves at zero, then the
// partial results. One for each device is enough, because every launch is on the same stream.
constexpr int64_t kCounters = 1 << 15;
constexpr int64_t kCounterBytes = kCounters * sizeof(int32_t);
constexpr int64_t kPartialBytes = 8 << 20;
constexpr int64_t kMaxChunks = 65535;
constexpr int kInterpretedMultiprocessors = 2;

struct Plans {
  KeyMap<std::shared_ptr<Plan>> by_key;
  std::unordered_map<c10::Device, uintptr_t> workspaces;

  // Has a mutex of its own, so that the compiling thread never needs the Lock.
  std::mutex queue_mutex;
  std::condition_variable queue_changed;
  std::vector<std::shared_ptr<Plan>> queue;
};

int64_t divide_up(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

bool compiles_synchronously(c10::Device device, const Policy& policy) {
  return policy.force || device.is_cpu() || at::globalContext().deterministicAlgorithms();
}

uintptr_t workspace_of(c10::Device device) {
  uintptr_t& address = immortal<Plans>().workspaces[device];
  if (!address) {
    constexpr size_t bytes = kCounterBytes + kPartialBytes;
    address = device.is_cuda() ? Gpu::get(device.index()).allocate(bytes)
                               : reinterpret_cast<uintptr_t>(std::calloc(bytes, 1));
  }
  return address;
}

void launch_cubin(
    const Kernel& kernel,
    std::array<int64_t, 2> grid,
    Arguments& arguments,
    c10::DeviceIndex index) {
  Gpu& gpu = Gpu::get(index);
  if (kernel.functions.size() <= static_cast<size_t>(index)) {
    kernel.functions.resize(index + 1, nullptr);
  }
  if (!kernel.functions[index]) {
    kernel.functions[index] = gpu.load(kernel.cubin, kernel.name, kernel.shared_bytes);
  }
  arguments.append(kernel.extra_pointers, 0);
  // A 32-bit parameter reads the low half of its slot.
  static_assert(std::endian::native == std::endian::little);
  c10::SmallVector<void*, 96> parameters;
  for (int64_t& argument : arguments) {
    parameters.push_back(&argument);
  }
  gpu.launch(kernel.functions[index], grid, kernel.warps, kernel.shared_bytes, parameters.data());
}

} // namespace

std::shared_ptr<Plan> find_plan(IntArrayRef structure, c10::Device device, const Policy& policy) {
  Plans& plans = immortal<Plans>();
  Key key(structure.begin(), structure.end());
  key.push_back(device.is_cuda() ? device.index() : -1 - policy.interprets);
  if (const auto found = plans.by_key.find(IntArrayRef(key)); found != plans.by_key.end()) {
    return found->second;
  }
  if (static_cast<int64_t>(plans.by_key.size()) >= limits.plans) {
    plans.by_key.clear();
  }
  const std::shared_ptr<Plan> plan(new Plan{structure.vec(), device});
  plans.by_key.emplace(IntArrayRef(key).vec(), plan);
  ++counters.plans_built;
  if (device.is_cpu() && !policy.interprets) {
    plan->settled = true;
  } else if (!compiles_synchronously(device, policy)) {
    const std::lock_guard<std::mutex> lock(plans.queue_mutex);
    plans.queue.push_back(plan);
    plans.queue_changed.notify_all();
  }
  return plan;
}

const Kernel* kernel_of(const std::shared_ptr<Plan>& plan, const Policy& policy) {
  if (!plan->settled && compiles_synchronously(plan->device, policy)) {
    PythonCall python;
    host().attr("compile_now")(plan);
  }
  return plan->kernel;
}

void launch(const Kernel& kernel, Extents extents, Arguments& arguments, c10::Device device) {
  std::array<int64_t, 2> grid{divide_up(extents.x, kernel.x_block), 1};
  if (kernel.programs_per_multiprocessor > 0) {
    const int multiprocessors =
        device.is_cuda() ? Gpu::get(device.index()).multiprocessors : kInterpretedMultiprocessors;
    int64_t chunks = kernel.programs_per_multiprocessor * multiprocessors / grid[0];
    if (kernel.partials > 0) {
      const int64_t bytes_per_chunk = kernel.partials * extents.x * sizeof(double);
      TORCH_INTERNAL_ASSERT(grid[0] <= kCounters && bytes_per_chunk <= kPartialBytes);
      chunks = std::min(chunks, kPartialBytes / bytes_per_chunk);
    }
    const int64_t blocks = divide_up(extents.r, kernel.r_block);
    const int64_t blocks_per_chunk = divide_up(blocks, std::clamp<int64_t>(chunks, 1, kMaxChunks));
    grid[1] = divide_up(blocks, blocks_per_chunk);
    arguments.push_back(blocks_per_chunk * kernel.r_block);
  }
  if (kernel.partials > 0) {
    const int64_t workspace = workspace_of(device);
    arguments.append({workspace, workspace + kCounterBytes});
  }
  if (kernel.cubin.empty()) {
    PythonCall python;
    kernel.interpreter(py::make_tuple(grid[0], grid[1]), IntArrayRef(arguments).vec());
  } else {
    launch_cubin(kernel, grid, arguments, device.index());
  }
  ++counters.launches;
  counters.fused_ops += kernel.ops;
}

void wait_for_queued_plans(std::chrono::milliseconds timeout) {
  Plans& plans = immortal<Plans>();
  std::unique_lock<std::mutex> lock(plans.queue_mutex);
  plans.queue_changed.wait_for(lock, timeout, [&] { return !plans.queue.empty(); });
}

std::vector<std::shared_ptr<Plan>> take_queued_plans() {
  Plans& plans = immortal<Plans>();
  const std::lock_guard<std::mutex> lock(plans.queue_mutex);
  return std::exchange(plans.queue, {});
}

} // namespace eagerlayout
