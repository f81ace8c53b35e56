#include "device/kernel_cache.h"

#include "base/calls.h"
#include "base/key_map.h"
#include "base/limits.h"
#include "base/state.h"
#include "device/queue.h"

namespace eagerlayout {
namespace {

// The delay before a failed load is retried doubles at most this many times.
constexpr int kMaxLoadBackoff = 16;

struct KernelCache {
  KeyMap<std::shared_ptr<KernelSlot>> by_key;

  // The slots that await compilation. They have a mutex of their own, so that the compiling thread never
  // needs the Lock.
  std::mutex queue_mutex;
  std::condition_variable queue_changed;
  std::vector<std::shared_ptr<KernelSlot>> queue;
};

bool compiles_synchronously(const KernelSlot& slot, const Policy& policy) {
  const bool is_interpreted = slot.device.is_cpu() && slot.backend == Backend::Triton;
  return policy.force || is_interpreted || thread_state.waits_for_kernels ||
      Lane::current(slot.device).capture || at::globalContext().deterministicAlgorithms();
}

// Loads the kernel on a GPU. The module and the workspace are allocated outside torch's allocator, which may
// have reserved all of the GPU's memory. Stock eager would still have found room in that reserve, so a
// failure returns false instead of throwing.
bool load(const Kernel& kernel, c10::Device device) {
  const c10::DeviceIndex index = device.index();
  if (kernel.functions.size() <= static_cast<size_t>(index)) {
    kernel.functions.resize(index + 1);
  }
  const bool needs_workspace = kernel.partials > 0 || kernel.reads_table;
  if (kernel.functions[index].handle && !(needs_workspace && !Lane::current(device).has_workspace())) {
    return true;
  }
  if (--kernel.launches_until_retry > 0) {
    return false;
  }
  try {
    if (needs_workspace) {
      Lane::current(device).workspace();
    }
    if (!kernel.functions[index].handle) {
      kernel.functions[index] =
          Gpu::get(index).load(kernel.cubin, kernel.name, kernel.warps, kernel.shared_bytes);
    }
    return true;
  } catch (const c10::Error& error) {
    kernel.launches_until_retry = int64_t{1} << std::min(kernel.failures++, kMaxLoadBackoff);
    if (process.reporting) {
      report("fallback", c10::str("a kernel did not load: ", error.what_without_backtrace()), 0);
    }
    return false;
  }
}

} // namespace

std::shared_ptr<KernelSlot>
find_kernel_slot(IntArrayRef structure, c10::Device device, const Policy& policy) {
  KernelCache& cache = immortal<KernelCache>();
  Key key(structure.begin(), structure.end());
  const Backend backend = policy.backend(device);
  key.append({device.is_cuda() ? device.index() : -1, static_cast<int64_t>(backend)});
  if (const auto* found = cache.by_key.find(key)) {
    return *found;
  }
  const std::shared_ptr<KernelSlot> slot(new KernelSlot{structure.vec(), device, backend});
  cache.by_key.remember(key, slot, limits.kernel_slots);
  ++counters.plans_built;
  if (backend == Backend::None || backend == Backend::Aten) {
    slot->is_final = true;
  } else if (!compiles_synchronously(*slot, policy)) {
    const std::lock_guard<std::mutex> lock(cache.queue_mutex);
    cache.queue.push_back(slot);
    cache.queue_changed.notify_all();
  }
  return slot;
}

const Kernel* kernel_of(const std::shared_ptr<KernelSlot>& slot, const Policy& policy) {
  if (!slot->is_final && compiles_synchronously(*slot, policy)) {
    PythonCall python;
    host().attr("compile_now")(slot);
  }
  const Kernel* kernel = slot->kernel;
  return kernel && (kernel->cubin.empty() || load(*kernel, slot->device)) ? kernel : nullptr;
}

void wait_for_queued_slots(std::chrono::milliseconds timeout) {
  KernelCache& cache = immortal<KernelCache>();
  std::unique_lock<std::mutex> lock(cache.queue_mutex);
  cache.queue_changed.wait_for(lock, timeout, [&] { return !cache.queue.empty(); });
}

std::vector<std::shared_ptr<KernelSlot>> take_queued_slots() {
  KernelCache& cache = immortal<KernelCache>();
  const std::lock_guard<std::mutex> lock(cache.queue_mutex);
  return std::exchange(cache.queue, {});
}

} // namespace eagerlayout
