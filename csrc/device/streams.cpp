#include "device/streams.h"

#include "base/state.h"
#include "device/queue.h"

namespace eagerlayout {
namespace {

struct Progress {
  // Counts the QueueScopes opened on any GPU.
  std::atomic<int64_t> epoch = 0;
  // The epoch at which each stream last waited for the default stream.
  std::unordered_map<c10::Stream, int64_t> waited_for;
};

// The GPU that finish_owed_waits() will wait for, when this thread's op ends.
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

// Records an event on the default stream. Holding the Lock tells dispatch/ordering.cpp that the event is not
// the program's. The caller must make `device` current, or recording would switch back to another GPU and
// create a context there.
c10::Event end_of_default_stream(c10::Device device) {
  const Lock lock;
  Queue::of(device).drain("another stream, or the host, had to follow the queue");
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

// Makes `stream` wait for the deferred work that has been submitted so far.
void catch_up(c10::Stream stream) {
  Progress& progress = immortal<Progress>();
  // Every context's default stream has id 0, so `waited_for` cannot tell them apart.
  const bool is_named = stream.id() != 0;
  if (is_named && progress.waited_for[stream] == progress.epoch) {
    return;
  }
  // A CUDA graph capture starts with nothing deferred and the device idle, and must not wait for outside
  // work.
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
  // If the GPU does not exist, leave the error to the op itself.
  return device.is_cuda() && immortal<Progress>().epoch > 0 && device.index() < gpu_count() &&
      !on_default_stream(device);
}

std::optional<c10::Device> gpu_in_use(c10::Device named) {
  if (!named.is_cuda() || immortal<Progress>().epoch == 0 || named.index() >= gpu_count()) {
    return std::nullopt;
  }
  const c10::Device gpu = named.has_index() ? named : cuda().getDevice();
  return Queue::of(gpu).has_deferred_work ? std::optional(gpu) : std::nullopt;
}

QueueScope::QueueScope(c10::Device device) {
  if (!device.is_cuda()) {
    return;
  }
  Queue& queue = Queue::of(device);
  ++immortal<Progress>().epoch;
  queue.has_deferred_work.store(true, std::memory_order_relaxed);
  // getDevice() is not enough: torch sets devices lazily, so it can name a GPU that is not yet current in
  // CUDA.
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
      const ErrorsIgnored ignored;
      catch_up(*previous_stream_);
    } catch (const c10::Error&) {
      // The device has failed. The program's next CUDA call reports that.
    }
  }
  if (previous_device_) {
    cuda().uncheckedSetDevice(*previous_device_);
  }
}

bool read_flag(const at::Tensor& flag) {
  const at::Tensor copy = Queue::of(flag.device()).issue(LibraryCall{[&] {
    return flag.to(at::kCPU, at::kBool, /*non_blocking=*/true);
  }});
  if (flag.is_cuda()) {
    wait_for_default_stream(flag.device());
  }
  return copy.item<bool>();
}

void finish_deferred_work(c10::Device device) {
  // Nothing is deferred during a suspension, and a capture forbids the wait.
  if (!device.is_cuda() || process.suspensions > 0) {
    return;
  }
  Queue& queue = Queue::of(device);
  const int64_t epoch = immortal<Progress>().epoch;
  if (!queue.has_deferred_work || queue.finished_epoch == epoch) {
    return;
  }
  if (Lock::held() && owed.value_or(device) == device) {
    owed = device;
  } else {
    wait_for_default_stream(device);
    // A scope that is still open may have more work to submit.
    queue.finished_epoch = Lock::held() ? 0 : epoch;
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

void order_after_deferred_work(c10::Device device) {
  if (!on_default_stream(device)) {
    catch_up(cuda().getStream(device));
  }
}

void order_after_deferred_work() {
  for_each_gpu_used([](c10::Device device) { order_after_deferred_work(device); });
}

} // namespace eagerlayout
