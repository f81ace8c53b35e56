#include "torch_headers.h"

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
// GROUP_SIZE in eagerlayout/kernels/row_sums.py.
constexpr int64_t kGroupSize = 16;
constexpr int kInterpretedMultiprocessors = 2;
// The wait before a failed load is tried again doubles this many times.
constexpr int kMaxLoadBackoff = 16;

struct Plans {
  KeyMap<std::shared_ptr<Plan>> by_key;
  std::unordered_map<c10::Device, uintptr_t> workspaces;

  // Has a mutex of its own, so that the compiling thread never needs the Lock.
  std::mutex queue_mutex;
  std::condition_variable queue_changed;
  std::vector<std::shared_ptr<Plan>> queue;
};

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

const Function& function_of(const Kernel& kernel, c10::DeviceIndex index) {
  return kernel.functions[index];
}

// The module and the workspace lie outside torch's allocator, which may hold all of the GPU's memory. The
// program's own op would still have found room there.
bool load(const Kernel& kernel, c10::Device device) {
  const c10::DeviceIndex index = device.index();
  if (kernel.functions.size() <= static_cast<size_t>(index)) {
    kernel.functions.resize(index + 1);
  }
  if (kernel.functions[index].handle) {
    return true;
  }
  if (--kernel.launches_until_retry > 0) {
    return false;
  }
  try {
    if (kernel.partials > 0) {
      workspace_of(device);
    }
    kernel.functions[index] =
        Gpu::get(index).load(kernel.cubin, kernel.name, kernel.warps, kernel.shared_bytes);
    return true;
  } catch (const c10::Error& error) {
    kernel.launches_until_retry = int64_t{1} << std::min(kernel.failures++, kMaxLoadBackoff);
    if (reporting) {
      report("fallback", c10::str("a kernel did not load: ", error.what_without_backtrace()), 0);
    }
    return false;
  }
}

// Programs that share a reduction do equal work, so any that had to wait for room would double its time.
int64_t programs_wanted(const Kernel& kernel, c10::Device device) {
  int64_t each = kernel.programs_per_multiprocessor;
  if (!device.is_cuda()) {
    return each * kInterpretedMultiprocessors;
  }
  if (kernel.partials > 0) {
    each = std::min<int64_t>(each, function_of(kernel, device.index()).occupancy);
  }
  return each * Gpu::get(device.index()).multiprocessors;
}

// The programs' totals, and those of their groups, must fit the workspace.
int64_t programs_for_rows(const Kernel& kernel, Extents extents, c10::Device device) {
  const int64_t room = kPartialBytes / (kernel.partials * extents.r * sizeof(float));
  const int64_t most = std::min(programs_wanted(kernel, device), (room - 1) * kGroupSize / (kGroupSize + 1));
  const int64_t blocks = divide_up(extents.x, kernel.x_block);
  return divide_up(blocks, divide_up(blocks, std::max<int64_t>(most, 1)));
}

void launch_cubin(
    const Kernel& kernel,
    std::array<int64_t, 2> grid,
    Arguments& arguments,
    c10::DeviceIndex index) {
  arguments.append(kernel.extra_pointers, 0);
  // A 32-bit parameter reads the low half of its slot.
  static_assert(std::endian::native == std::endian::little);
  c10::SmallVector<void*, 96> parameters;
  for (int64_t& argument : arguments) {
    parameters.push_back(&argument);
  }
  Gpu::get(index).launch(
      function_of(kernel, index).handle, grid, kernel.warps, kernel.shared_bytes, parameters.data());
}

} // namespace

std::shared_ptr<Plan> find_plan(IntArrayRef structure, c10::Device device, const Policy& policy) {
  Plans& plans = immortal<Plans>();
  Key key(structure.begin(), structure.end());
  key.push_back(device.is_cuda() ? device.index() : -1 - policy.interprets);
  if (const auto* found = plans.by_key.find(key)) {
    return *found;
  }
  const std::shared_ptr<Plan> plan(new Plan{structure.vec(), device});
  plans.by_key.remember(key, plan, limits.plans);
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
  const Kernel* kernel = plan->kernel;
  return kernel && (kernel->cubin.empty() || load(*kernel, plan->device)) ? kernel : nullptr;
}

int64_t scalar_argument(const Number& number, ScalarType type) {
  if (type == at::kFloat) {
    const float value = number.type == Number::Type::Float ? static_cast<float>(number.real)
                                                           : static_cast<float>(number.integer);
    return std::bit_cast<uint32_t>(value);
  }
  return type == at::kDouble ? std::bit_cast<int64_t>(number.real) : number.integer;
}

std::array<int64_t, 2>
choose_grid(const Kernel& kernel, Extents extents, Arguments& arguments, c10::Device device) {
  std::array<int64_t, 2> grid{divide_up(extents.x, kernel.x_block), 1};
  if (kernel.sums_rows) {
    grid[0] = programs_for_rows(kernel, extents, device);
  } else if (kernel.programs_per_multiprocessor > 0) {
    int64_t chunks = programs_wanted(kernel, device) / grid[0];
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
  return grid;
}

void launch(const Kernel& kernel, Extents extents, Arguments& arguments, c10::Device device) {
  launch_grid(kernel, choose_grid(kernel, extents, arguments, device), arguments, device);
}

void launch_grid(
    const Kernel& kernel,
    std::array<int64_t, 2> grid,
    Arguments& arguments,
    c10::Device device) {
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
