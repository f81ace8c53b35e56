#include "device/lane.h"

#include "base/state.h"
#include "base/tensors.h"
#include "device/cuda_driver.h"

namespace eagerlayout {
namespace {

// Newest first. Grows under `lanes_mutex`.
std::atomic<Lane*> lanes = nullptr;
std::mutex lanes_mutex;

ByDevice<std::atomic<Lane*>> default_lanes;

constexpr int64_t kWorkspaceBytes =
    Workspace::kCounterBytes + Workspace::kPartialBytes + Workspace::kTableBytes;

} // namespace

Lane* Lane::find(c10::Stream stream) {
  static constinit thread_local Lane* last_found = nullptr;
  if (last_found && last_found->stream == stream) {
    return last_found;
  }
  for (Lane* lane = lanes; lane; lane = lane->next_) {
    if (lane->stream == stream) {
      return last_found = lane;
    }
  }
  return nullptr;
}

Lane& Lane::of(c10::Stream stream) {
  if (Lane* lane = find(stream)) {
    return *lane;
  }
  const std::lock_guard<std::mutex> lock(lanes_mutex);
  if (!find(stream)) {
    auto* lane = new Lane(stream);
    lane->next_ = lanes;
    lanes = lane;
  }
  return *find(stream);
}

void Lane::for_each(c10::function_ref<void(Lane&)> visit) {
  for (Lane* lane = lanes; lane; lane = lane->next_) {
    visit(*lane);
  }
}

Lane& Lane::current(c10::Device device) {
  if (device.is_cuda() && process.uses_side_streams.load(std::memory_order_relaxed)) {
    if (Lane* lane = find(c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(device))) {
      return *lane;
    }
  }
  std::atomic<Lane*>& slot = default_lanes[device];
  if (C10_UNLIKELY(!slot.load(std::memory_order_acquire))) {
    slot = &of(c10::Stream(c10::Stream::DEFAULT, device.is_cuda() ? device : c10::Device(c10::kCPU)));
  }
  return *slot.load(std::memory_order_acquire);
}

Workspace Lane::workspace() {
  const auto zeroed = [&](int64_t address) {
    Gpu::get(stream.device_index()).clear(stream.native_handle(), address, Workspace::kCounterBytes);
    return address;
  };
  if (capture && !graphs_workspace_) {
    c10::DataPtr memory = allocator_of(c10::kCUDA)->allocate(kWorkspaceBytes);
    zeroed(reinterpret_cast<int64_t>(memory.get()));
    graphs_workspace_ = std::move(memory);
  } else if (!capture && !workspace_) {
    workspace_ = device().is_cuda() ? zeroed(Gpu::get(stream.device_index()).allocate(kWorkspaceBytes))
                                    : reinterpret_cast<int64_t>(std::calloc(kWorkspaceBytes, 1));
  }
  const int64_t start = capture ? reinterpret_cast<int64_t>(graphs_workspace_.get()) : workspace_;
  return {start, start + Workspace::kCounterBytes, start + kWorkspaceBytes - Workspace::kTableBytes};
}

void Lane::set_capture(CaptureId id) {
  buffers.clear();
  graphs_workspace_.clear();
  // An event that is recorded inside a capture cannot be waited for outside it, nor the reverse.
  progress.ends.clear();
  progress.finished = progress.epoch++;
  progress.has_work = false;
  ++generation;
  capture = id;
}

} // namespace eagerlayout
