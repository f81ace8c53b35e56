#include "device/streams.h"

#include "base/extensions.h"
#include "base/state.h"
#include "device/queue.h"

namespace eagerlayout {
namespace {

// Enough for a program that keeps a few steps in flight, as a prefetcher does.
constexpr size_t kEpochEndsKept = 8;

struct Captures {
  std::vector<CaptureId> open;
};

std::atomic<bool> any_gpu_used = false;

// What finish_owed_waits() will wait for, when this thread's op ends.
thread_local std::vector<Mark> owed;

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

// Whether the stream is in a capture that the lane is not: one that has failed, or that native code began.
bool is_captured_unseen(const Lane& lane) {
  return capture_of(lane.stream) != lane.capture;
}

// An event that follows the marked work, and the last epoch that it follows. Null if none can be recorded.
std::pair<std::shared_ptr<c10::Event>, int64_t> end_of(Mark mark) {
  const Lock lock;
  Lane::Progress& progress = mark.lane->progress;
  if (mark.epoch == progress.epoch) {
    progress.has_work = true;
    end_epoch(*mark.lane);
  }
  const int64_t age = std::min(progress.epoch - mark.epoch, std::ssize(progress.ends));
  return {age > 0 ? progress.ends.end()[-age] : nullptr, progress.epoch - age};
}

void wait_on_host(Mark mark) {
  Lane& lane = *mark.lane;
  std::shared_ptr<c10::Event> done;
  {
    const Lock lock;
    if (lane.capture || mark.epoch <= lane.progress.finished) {
      return;
    }
    std::tie(done, mark.epoch) = end_of(mark);
  }
  if (!done) {
    return;
  }
  const c10::DeviceGuard guard(lane.device());
  const RelaxedCapture relaxed;
  wait_without_gil([&] { done->synchronize(); });
  // Of two threads' stores the lower may win, which only costs another wait.
  if (mark.epoch > lane.progress.finished) {
    lane.progress.finished = mark.epoch;
  }
}

} // namespace

bool on_default_stream(c10::Device device) {
  return !device.is_cuda() || (cuda().getStream(device).id() == 0 && !has_foreign_context());
}

CaptureId capture_of(c10::Stream stream) {
  return stream.id() == 0 ? 0 : Gpu::get(stream.device_index()).capture_of(stream.native_handle());
}

bool is_current(const Lane& lane) {
  return !lane.device().is_cuda() ||
      (cuda().getStream(lane.device()) == lane.stream && !has_foreign_context());
}

Lane* lane_for_ops(c10::Device device) {
  if (on_default_stream(device)) {
    return &Lane::current(device);
  }
  const c10::Stream stream = cuda().getStream(device);
  if (!has_driver() || !is_pooled(stream) || in_foreign_context()) {
    return nullptr;
  }
  Lane& lane = Lane::of(stream);
  // Asking the driver takes as long as a small op. Only native code can begin a capture unseen.
  const bool may_capture =
      process.captures > 0 || process.suspensions > 0 || lane.is_shared || extension_may_keep_addresses();
  const CaptureId capture = may_capture ? capture_of(stream) : 0;
  if (capture != lane.capture) {
    // A stream joins a capture by waiting for one of its events.
    const Lock lock;
    if (!contains(immortal<Captures>().open, capture)) {
      return nullptr;
    }
    lane.set_capture(capture);
  }
  return lane.is_shared && !capture ? nullptr : &lane;
}

void add_capture(CaptureId id) {
  immortal<Captures>().open.push_back(id);
  ++process.captures;
}

void remove_capture(CaptureId id) {
  process.captures -= std::erase(immortal<Captures>().open, id);
}

bool names_foreign_stream(c10::Device device) {
  const std::optional<c10::Device> gpu = gpu_in_use(device);
  return gpu && !lane_for_ops(*gpu);
}

std::optional<c10::Device> gpu_in_use(c10::Device named) {
  // If the GPU does not exist, leave the error to the op itself.
  if (!named.is_cuda() || !any_gpu_used || named.index() >= gpu_count()) {
    return std::nullopt;
  }
  const c10::Device gpu = named.has_index() ? named : cuda().getDevice();
  return Queue::of(gpu).has_deferred_work ? std::optional(gpu) : std::nullopt;
}

QueueScope::QueueScope(Lane& lane) {
  const c10::Device device = lane.device();
  if (!device.is_cuda()) {
    return;
  }
  lane.progress.has_work = true;
  any_gpu_used.store(true, std::memory_order_relaxed);
  Queue::of(device).has_deferred_work.store(true, std::memory_order_relaxed);
  // getDevice() is not enough: torch sets devices lazily, so it can name a GPU that is not yet current in
  // CUDA.
  if (const c10::Device previous = gpu_count() > 1 ? cuda().exchangeDevice(device) : device;
      previous != device) {
    previous_device_ = previous;
  }
  if (!is_current(lane)) {
    if (has_foreign_context()) {
      primary_context_.emplace(Gpu::get(device.index()));
    }
    previous_stream_ = cuda().exchangeStream(lane.stream);
  }
  if (process.captures.load(std::memory_order_relaxed) > 0) {
    relaxed_.emplace();
  }
}

QueueScope::~QueueScope() {
  primary_context_.reset();
  if (previous_stream_) {
    cuda().exchangeStream(*previous_stream_);
  }
  if (previous_device_) {
    cuda().uncheckedSetDevice(*previous_device_);
  }
}

Mark latest_mark(Lane& lane) {
  return {&lane, lane.progress.epoch - !lane.progress.has_work};
}

// Holding the Lock tells dispatch/ordering.cpp that the event is not the program's.
void end_epoch(Lane& lane) {
  Lane::Progress& progress = lane.progress;
  if (!progress.has_work || !lane.device().is_cuda() || is_captured_unseen(lane)) {
    return;
  }
  Queue::of(lane.device()).drain("another stream, or the host, had to follow the queue");
  // Recording would otherwise switch back to another GPU, and create a context there.
  const c10::DeviceGuard guard(lane.device());
  std::optional<Gpu::Current> primary;
  if (has_foreign_context()) {
    primary.emplace(Gpu::get(lane.device().index()));
  }
  const auto event = std::make_shared<c10::Event>(c10::kCUDA);
  event->record(lane.stream);
  progress.ends.push_back(event);
  if (progress.ends.size() > kEpochEndsKept) {
    progress.ends.pop_front();
  }
  ++progress.epoch;
  progress.has_work = false;
}

void follow(Mark mark) {
  if (!mark.lane || mark.epoch <= mark.lane->progress.finished || is_current(*mark.lane)) {
    return;
  }
  Lane& lane = *mark.lane;
  const c10::Stream stream = cuda().getStream(lane.device());
  // Every context's default stream has id 0, and an external stream's id may be reused.
  const bool is_named = !has_foreign_context() && (stream.id() == 0 || is_pooled(stream));
  if (is_named && lane.progress.followed_by[stream] >= mark.epoch) {
    return;
  }
  // No wait may cross the edge of a capture. The host has waited for all earlier work when one begins.
  if (has_driver() ? capture_of(stream) != lane.capture : process.suspensions > 0) {
    return;
  }
  const auto [event, epoch] = end_of(mark);
  if (!event) {
    return;
  }
  const c10::DeviceGuard guard(lane.device());
  event->block(stream);
  if (is_named) {
    lane.progress.followed_by[stream] = epoch;
  }
}

void finish(Mark mark) {
  // Nothing is deferred during a suspension, which may be for a capture.
  if (!mark.lane || !mark.lane->device().is_cuda() || mark.epoch <= mark.lane->progress.finished ||
      process.suspensions > 0) {
    return;
  }
  Lock::held() ? owed.push_back(mark) : wait_on_host(mark);
}

void finish_all_lanes() {
  {
    const Lock lock;
    Lane::for_each([](Lane& lane) { finish(latest_mark(lane)); });
  }
  finish_owed_waits();
}

void finish_owed_waits() {
  if (C10_UNLIKELY(!owed.empty()) && !Lock::held()) {
    std::ranges::for_each(std::exchange(owed, {}), wait_on_host);
  }
}

bool read_flag(const at::Tensor& flag) {
  const at::Tensor copy = Queue::of(flag.device()).issue(LibraryCall{[&] {
    return flag.to(at::kCPU, at::kBool, /*non_blocking=*/true);
  }});
  if (flag.is_cuda()) {
    Lane& lane = Lane::current(flag.device());
    wait_on_host(mark_work(lane));
    // The scope around this call may have more work to submit.
    mark_work(lane);
  }
  return copy.item<bool>();
}

NoBenchmarksInCapture::NoBenchmarksInCapture(c10::Device device)
    : was_on_(process.captures > 0 && Lane::current(device).capture && at::globalContext().benchmarkCuDNN()) {
  if (was_on_) {
    at::globalContext().setBenchmarkCuDNN(false);
  }
}

NoBenchmarksInCapture::~NoBenchmarksInCapture() {
  if (was_on_) {
    at::globalContext().setBenchmarkCuDNN(true);
  }
}

} // namespace eagerlayout
