#include "device/streams.h"

#include "base/state.h"
#include "device/queue.h"

namespace eagerlayout {
namespace {

struct Progress {
  // Counts scopes of deferred work on any GPU.
  std::atomic<int64_t> epoch = 0;
  std::unordered_map<c10::Stream, int64_t> waited_for;
};

// The GPU that this thread waits for when its op ends.
thread_local std::optional<c10::Device> owed;

const c10::impl::DeviceGuardImplInterface& cuda() {
  return *c10::impl::getDeviceGuardImpl(c10::kCUDA);
}

int gpu_count() {
  static const int count = cuda().deviceCount();
  return count;
}

bool has_foreign_context() {
  return has_driver() && in_foreign_context();
}

template <class Visit>
void for_each_gpu_used(Visit visit) {
  if (immortal<Progress>().epoch > 0) {
    Queue::for_each([&](const Queue& queue) {
      if (queue.has_deferred_work) {
        visit(queue.stream.device());
      }
    });
  }
}

// The Lock tells ordering.cpp that the event is not the program's. The caller makes the device current, or
// the event would go back to another GPU and create a context there.
c10::Event end_of_default_stream(c10::Device device) {
  const Lock lock;
  std::optional<Gpu::Current> primary;
  if (has_foreign_context()) {
    primary.emplace(Gpu::get(device.index()));
  }
  c10::Event event(c10::kCUDA);
  event.record(Queue::of(device).stream);
  return event;
}

void wait_for_default_stream(c10::Device device) {
  const c10::DeviceGuard guard(device);
  const c10::Event done = end_of_default_stream(device);
  wait_without_gil([&] { done.synchronize(); });
}

void catch_up(c10::Stream stream) {
  Progress& progress = immortal<Progress>();
  // Each context has a default stream of its own, under one name.
  const bool is_named = stream.id() != 0;
  if (is_named && progress.waited_for[stream] == progress.epoch) {
    return;
  }
  // A capture starts with nothing deferred and the device idle, and may not wait for outside work.
  if (has_driver() ? is_capturing(stream.native_handle()) : process.suspensions > 0) {
    return;
  }
  const c10::DeviceGuard guard(stream.device());
  end_of_default_stream(stream.device()).block(stream);
  progress.waited_for[stream] = progress.epoch;
}

} // namespace

bool on_default_stream(c10::Device device) {
  return !device.is_cuda() || (cuda().getStream(device).id() == 0 && !has_foreign_context());
}

bool names_side_stream(c10::Device device) {
  // The call itself reports a GPU that does not exist.
  return device.is_cuda() && immortal<Progress>().epoch > 0 && device.index() < gpu_count() &&
      !on_default_stream(device);
}

QueueScope::QueueScope(c10::Device device) {
  if (!device.is_cuda()) {
    return;
  }
  Queue& queue = Queue::of(device);
  ++immortal<Progress>().epoch;
  queue.has_deferred_work.store(true, std::memory_order_relaxed);
  // getDevice() will not do: it can name a GPU that torch has yet to tell CUDA about.
  if (const c10::Device previous = gpu_count() > 1 ? cuda().exchangeDevice(device) : device;
      previous != device) {
    previous_device_ = previous;
  }
  if (!on_default_stream(device)) {
    if (has_foreign_context()) {
      primary_context_.emplace(Gpu::get(device.index()));
    }
    previous_stream_ = cuda().exchangeStream(queue.stream);
  }
}

QueueScope::~QueueScope() {
  primary_context_.reset();
  if (previous_stream_) {
    cuda().exchangeStream(*previous_stream_);
    try {
      catch_up(*previous_stream_);
    } catch (const c10::Error&) {
      // The device has failed, which the program's next call reports.
    }
  }
  if (previous_device_) {
    cuda().uncheckedSetDevice(*previous_device_);
  }
}

bool read_flag(const at::Tensor& flag) {
  const at::Tensor copy = Queue::of(flag.device()).submit(LibraryCall{[&] {
    return flag.to(at::kCPU, at::kBool, /*non_blocking=*/true);
  }});
  if (flag.is_cuda()) {
    wait_for_default_stream(flag.device());
  }
  return copy.item<bool>();
}

bool is_default_stream_idle(c10::Device device) {
  const Lock lock;
  return cuda().queryStream(Queue::of(device).stream);
}

void finish_deferred_work(c10::Device device) {
  // Nothing is deferred during a suspension, and a capture forbids the wait.
  if (!device.is_cuda() || process.suspensions > 0) {
    return;
  }
  if (Lock::held() && owed.value_or(device) == device) {
    owed = device;
  } else {
    wait_for_default_stream(device);
  }
}

void finish_deferred_work() {
  for_each_gpu_used([](c10::Device device) { finish_deferred_work(device); });
}

void finish_owed_waits() {
  if (owed && !Lock::held()) {
    wait_for_default_stream(*std::exchange(owed, std::nullopt));
  }
}

void wait_for_deferred_work(c10::Device device) {
  if (!on_default_stream(device)) {
    catch_up(cuda().getStream(device));
  }
}

void wait_for_deferred_work() {
  for_each_gpu_used([](c10::Device device) { wait_for_deferred_work(device); });
}

} // namespace eagerlayout
