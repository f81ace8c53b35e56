#include "torch_headers.h"

#include "driver.h"
#include "streams.h"

namespace eagerlayout {
namespace {

struct Progress {
  // Counts scopes of deferred work on any GPU.
  std::atomic<int64_t> epoch = 0;
  std::unordered_map<c10::Stream, int64_t> waited_for;
};

const c10::impl::DeviceGuardImplInterface& cuda() {
  return *c10::impl::getDeviceGuardImpl(c10::kCUDA);
}

int gpu_count() {
  static const int count = cuda().deviceCount();
  return count;
}

c10::Stream default_stream(c10::Device device) {
  return c10::Stream(c10::Stream::DEFAULT, device);
}

void catch_up(c10::Stream stream) {
  Progress& progress = immortal<Progress>();
  // A capture starts with nothing deferred and the device idle, and may not wait for outside work.
  if (progress.waited_for[stream] == progress.epoch || is_capturing(stream.native_handle())) {
    return;
  }
  // Without it the event would go back to the current GPU, and create a context there.
  const c10::DeviceGuard guard(stream.device());
  c10::Event done(c10::kCUDA);
  done.record(default_stream(stream.device()));
  done.block(stream);
  progress.waited_for[stream] = progress.epoch;
}

} // namespace

bool on_default_stream(c10::Device device) {
  return !device.is_cuda() || cuda().getStream(device).id() == 0;
}

bool names_side_stream(c10::Device device) {
  // The call itself reports a GPU that does not exist.
  return device.is_cuda() && immortal<Progress>().epoch > 0 && device.index() < gpu_count() &&
      !on_default_stream(device);
}

OnDefaultStream::OnDefaultStream(c10::Device device) {
  if (!device.is_cuda()) {
    return;
  }
  ++immortal<Progress>().epoch;
  // getDevice() will not do: it can name a GPU that torch has yet to tell CUDA about.
  if (const c10::Device previous = gpu_count() > 1 ? cuda().exchangeDevice(device) : device;
      previous != device) {
    previous_device_ = previous;
  }
  if (!on_default_stream(device)) {
    previous_stream_ = cuda().exchangeStream(default_stream(device));
  }
}

OnDefaultStream::~OnDefaultStream() {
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

void finish_deferred_work(c10::Device device) {
  if (!device.is_cuda()) {
    return;
  }
  const c10::DeviceGuard guard(device);
  // Unlike the stream's own synchronize(), this is no error under torch.cuda.set_sync_debug_mode().
  c10::Event done(c10::kCUDA);
  done.record(default_stream(device));
  wait_without_gil([&] { done.synchronize(); });
}

void wait_for_deferred_work(c10::Device device) {
  if (!on_default_stream(device)) {
    catch_up(cuda().getStream(device));
  }
}

void wait_for_deferred_work() {
  for (c10::DeviceIndex index = 0; immortal<Progress>().epoch > 0 && index < gpu_count(); ++index) {
    wait_for_deferred_work(c10::Device(c10::kCUDA, index));
  }
}

} // namespace eagerlayout
