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

c10::Stream default_stream(c10::Device device) {
  return c10::Stream(c10::Stream::DEFAULT, device);
}

void catch_up(c10::Stream stream) {
  Progress& progress = immortal<Progress>();
  // A capture starts with nothing deferred and the device idle, and may not wait for outside work.
  if (progress.waited_for[stream] == progress.epoch || is_capturing(stream.native_handle())) {
    return;
  }
  c10::Event done(c10::kCUDA);
  done.record(default_stream(stream.device()));
  done.block(stream);
  progress.waited_for[stream] = progress.epoch;
}

} // namespace

bool on_default_stream(c10::Device device) {
  return !device.is_cuda() || cuda().getStream(device).id() == 0;
}

OnDefaultStream::OnDefaultStream(c10::Device device) {
  if (!device.is_cuda()) {
    return;
  }
  ++immortal<Progress>().epoch;
  static const bool several_gpus = cuda().deviceCount() > 1;
  if (several_gpus && cuda().getDevice() != device) {
    previous_device_ = cuda().exchangeDevice(device);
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
  if (device.is_cuda() && program_uses_events) {
    default_stream(device).synchronize();
  }
}

bool gpu_work_was_deferred() {
  return immortal<Progress>().epoch > 0;
}

void wait_for_deferred_work(c10::Device device) {
  if (!on_default_stream(device)) {
    catch_up(cuda().getStream(device));
  }
}

} // namespace eagerlayout
