#include "device/queue.h"

#include "base/calls.h"

namespace eagerlayout {
namespace {

// The CPU's queue, and then one for each GPU.
std::array<std::atomic<Queue*>, std::numeric_limits<c10::DeviceIndex>::max() + 2> queues;

} // namespace

Queue::Queue(c10::Device device)
    : stream(c10::Stream::DEFAULT, device),
      buffers(device),
      handle_(device.is_cuda() ? stream.native_handle() : nullptr) {}

Queue& Queue::of(c10::Device device) {
  TORCH_INTERNAL_ASSERT(device.is_cpu() || device.has_index());
  std::atomic<Queue*>& slot = queues[device.is_cuda() ? device.index() + 1 : 0];
  Queue* queue = slot.load(std::memory_order_acquire);
  if (C10_UNLIKELY(!queue)) {
    std::unique_ptr<Queue> fresh(new Queue(device));
    if (slot.compare_exchange_strong(queue, fresh.get())) {
      queue = fresh.release();
    }
  }
  return *queue;
}

void Queue::for_each(c10::function_ref<void(Queue&)> visit) {
  for (Queue* queue : queues) {
    if (queue) {
      visit(*queue);
    }
  }
}

void Queue::free_spare_buffers() {
  for_each([](Queue& queue) { queue.buffers.clear(); });
}

void Queue::submit(const KernelLaunch& command) {
  const auto& [kernel, grid, arguments] = command;
  TORCH_INTERNAL_ASSERT(
      std::ssize(arguments) == kernel.parameters,
      "eagerlayout: ",
      kernel.name,
      " takes ",
      kernel.parameters,
      " arguments, but got ",
      arguments.size());
  if (kernel.cubin.empty()) {
    PythonCall python;
    kernel.interpreter(py::make_tuple(grid[0], grid[1]), IntArrayRef(arguments).vec());
  } else {
    arguments.append(kernel.extra_pointers, 0);
    // A 32-bit parameter reads the low half of its 64-bit argument.
    static_assert(std::endian::native == std::endian::little);
    c10::SmallVector<void*, 96> parameters;
    for (int64_t& argument : arguments) {
      parameters.push_back(&argument);
    }
    const c10::DeviceIndex index = stream.device_index();
    Gpu::get(index).launch(
        handle_, kernel.functions[index].handle, grid, kernel.warps, kernel.shared_bytes, parameters.data());
  }
  ++counters.launches;
  counters.fused_ops += kernel.ops;
}

Workspace Queue::workspace() {
  if (!workspace_.counters) {
    constexpr size_t bytes = Workspace::kCounterBytes + Workspace::kPartialBytes;
    const int64_t start = stream.device().is_cuda() ? Gpu::get(stream.device_index()).allocate(bytes)
                                                    : reinterpret_cast<int64_t>(std::calloc(bytes, 1));
    workspace_ = {start, start + Workspace::kCounterBytes};
  }
  return workspace_;
}

} // namespace eagerlayout
