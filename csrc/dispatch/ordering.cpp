#include "dispatch/ordering.h"

#include "base/state.h"
#include "base/tensors.h"
#include "base/turns.h"
#include "device/queue.h"
#include "device/streams.h"
#include "device/write_hook.h"
#include "eval/weight_refresh.h"
#include "ir/loans.h"
#include "ir/stream_sharing.h"
#include "ir/weight_cache.h"
#include "ir/write_barrier.h"
#include "tensor/flush.h"
#include "tensor/lazy_tensor.h"

namespace eagerlayout {
namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

// Whether a call into torch is the runtime's own, and not the program's.
bool is_ours() {
  return Lock::held() || thread_state.is_launch_thread;
}

void note_unflushed_synchronisation() {
  drain_queues("the program synchronised");
  end_turn();
  end_forward_pass();
  Lane::for_each([](Lane& lane) {
    if (lane.device().is_cuda()) {
      lane.last_unflushed = ++lane.synchronisations;
    }
  });
}

// Whether a wait for the current stream covers the lane. A stream that has no lane counts as the default
// stream, whose work it follows unless it was made non-blocking.
bool is_awaited_with_current_stream(const Lane& lane) {
  return &lane == &Lane::current(lane.device());
}

// The last flag of `copy_` and of `_to_copy` is `non_blocking`.
bool is_blocking_transfer(const Call& call) {
  bool on_host = false, on_gpu = false;
  for (const at::Tensor* tensor : call.tensors) {
    (tensor->is_cuda() ? on_gpu : on_host) = true;
  }
  bool blocks = true;
  for (size_t index = 1; index < call.count; ++index) {
    const c10::IValue& argument = call.argument(index);
    if (argument.isDevice()) {
      (argument.toDevice().is_cuda() ? on_gpu : on_host) = true;
    } else if (argument.isBool()) {
      blocks = !argument.toBool();
    }
  }
  return on_host && on_gpu && blocks;
}

bool waits_for_gpu(const Call& call, Rule::Waits waits) {
  const auto is_mask = [](const at::Tensor* tensor) { return tensor->scalar_type() == at::kBool; };
  switch (waits) {
    case Rule::Waits::Never:
      break;
    case Rule::Waits::Always:
      return call.device.is_cuda();
    case Rule::Waits::InBlockingTransfer:
      return is_blocking_transfer(call);
    case Rule::Waits::WithAMask:
      return call.device.is_cuda() && std::any_of(call.tensors.begin() + 1, call.tensors.end(), is_mask);
  }
  return false;
}

// For an op of which waits_for_gpu() holds. That errs towards waiting, and a report must not.
void report_gpu_wait(const Call& call, Rule::Waits waits) {
  const at::Tensor& last = *call.tensors.back();
  const bool fills_mask = waits == Rule::Waits::WithAMask && last.is_cpu() && last.numel() == 1;
  const std::optional<int> size = call.op.schema().argumentIndexWithName("output_size");
  if (fills_mask || (size && !call.argument(*size).isNone())) {
    return;
  }
  const Lock lock;
  report(
      "sync",
      waits == Rule::Waits::InBlockingTransfer ? "the host waits for the GPU, in a blocking copy"
          : waits == Rule::Waits::WithAMask    ? "the host waits for the GPU, to count a mask's elements"
                                               : "the host waits for the GPU, to read a value or a size",
      0);
}

// Observes stream and event calls, and forwards everything to CUDA's own device guard.
class WatchingGuard final : public c10::impl::DeviceGuardImplInterface {
 public:
  explicit WatchingGuard(const DeviceGuardImplInterface& real) : real_(real) {}

  Stream exchangeStream(Stream stream) const override {
    if (stream.id() != 0 && !is_ours()) {
      before_side_stream();
    }
    return real_.exchangeStream(stream);
  }
  void record(void** event, const Stream& stream, DeviceIndex index, c10::EventFlag flag) const override {
    before_synchronisation(stream);
    real_.record(event, stream, index, flag);
  }
  bool queryStream(const Stream& stream) const override {
    before_synchronisation(stream);
    return real_.queryStream(stream);
  }
  void synchronizeStream(const Stream& stream) const override {
    before_synchronisation(stream);
    report_synchronise_call();
    real_.synchronizeStream(stream);
  }
  void synchronizeDevice(DeviceIndex index) const override {
    before_device_synchronisation();
    report_synchronise_call();
    real_.synchronizeDevice(index);
  }
  void block(void* event, const Stream& stream) const override {
    before_stream_waits(stream);
    real_.block(event, stream);
  }
  // Other streams may have been writing weights.
  bool queryEvent(void* event) const override {
    end_pass_unless_ours();
    return real_.queryEvent(event);
  }
  void synchronizeEvent(void* event) const override {
    end_pass_unless_ours();
    real_.synchronizeEvent(event);
  }

  c10::DeviceType type() const override {
    return real_.type();
  }
  Device exchangeDevice(Device device) const override {
    return real_.exchangeDevice(device);
  }
  Device getDevice() const override {
    return real_.getDevice();
  }
  void setDevice(Device device) const override {
    real_.setDevice(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    real_.uncheckedSetDevice(device);
  }
  Stream getStream(Device device) const override {
    return real_.getStream(device);
  }
  Stream getDefaultStream(Device device) const override {
    return real_.getDefaultStream(device);
  }
  Stream getStreamFromGlobalPool(Device device, bool is_high_priority) const override {
    return real_.getStreamFromGlobalPool(device, is_high_priority);
  }
  Stream getNewStream(Device device, int priority) const override {
    return real_.getNewStream(device, priority);
  }
  void* getStreamNativeHandle(const Stream stream) const override {
    return real_.getStreamNativeHandle(stream);
  }
  void destroyEvent(void* event, DeviceIndex index) const noexcept override {
    real_.destroyEvent(event, index);
  }
  DeviceIndex deviceCount() const noexcept override {
    return real_.deviceCount();
  }
  c10::DeviceCapability getDeviceCapability(Device device) const override {
    return real_.getDeviceCapability(device);
  }
  void recordDataPtrOnStream(const c10::DataPtr& pointer, const Stream& stream) const override {
    real_.recordDataPtrOnStream(pointer, stream);
  }
  double elapsedTime(void* first, void* second, DeviceIndex index) const override {
    return real_.elapsedTime(first, second, index);
  }
  bool isStreamCapturing(const Stream& stream) const {
    return forward_is_capturing(real_, stream);
  }

 private:
  static void end_pass_unless_ours() {
    if (!is_ours()) {
      end_forward_pass();
    }
  }
  // Older versions of torch lack the method.
  template <class Guard>
  static bool forward_is_capturing(const Guard& guard, const Stream& stream) {
    if constexpr (requires { guard.isStreamCapturing(stream); }) {
      return guard.isStreamCapturing(stream);
    }
    return false;
  }

  const DeviceGuardImplInterface& real_;
};

} // namespace

void before_synchronisation(Lanes lanes) {
  // The runtime's own events are recorded under the Lock, or by a library on the launch thread.
  if (is_ours() || in_forked_child()) {
    return;
  }
  end_forward_pass();
  // A timing should include this thread's work on the CPU.
  flush("the program synchronised", [&](const Lane& lane) { return lane.device().is_cpu() || lanes(lane); });
  end_turn();
  const Lock lock;
  Lane::for_each([&](Lane& lane) {
    if (lane.device().is_cuda() && lanes(lane)) {
      ++lane.synchronisations;
      if (process.uses_side_streams) {
        end_epoch(lane);
      }
    }
  });
}

void before_synchronisation(Stream stream) {
  before_synchronisation([&](const Lane& lane) { return lane.stream == stream; });
}

void before_device_synchronisation() {
  before_synchronisation([](const Lane& lane) { return !lane.capture; });
}

void before_stream_waits(c10::Stream stream) {
  if (is_ours()) {
    return;
  }
  // Other streams may have been writing weights.
  end_forward_pass();
  // If the event is a capture's, the stream joins that capture. The graph would then record the work that we
  // have deferred on the stream so far.
  if (Lane* waiting = process.captures > 0 && is_pooled(stream) ? Lane::find(stream) : nullptr;
      waiting && !capture_of(stream)) {
    const Lock lock;
    materialise_all("its stream may join a capture", [&](const Lane& lane) { return &lane == waiting; });
    sweep_weight_cache();
  }
}

void report_synchronise_call() {
  if (process.reporting && !is_ours() && !in_forked_child() && active_policy()) {
    const Lock lock;
    report("sync", "the host waits for the GPU, in synchronize()", 0);
  }
}

void before_op(const Call& call, const Rule& rule) {
  // A factory may need the memory of a tensor that the program has just dropped.
  if (call.tensors.empty() || rule.kind == Rule::Kind::Metadata) {
    end_finished_loans();
  }
  if (waits_for_gpu(call, rule.waits)) {
    process.uses_side_streams ? before_synchronisation(is_awaited_with_current_stream)
                              : note_unflushed_synchronisation();
    if (process.reporting && !call.tensors.empty()) {
      report_gpu_wait(call, rule.waits);
    }
  }
}

void before_side_stream() {
  if (process.uses_side_streams.load(std::memory_order_relaxed) || process.uses_side_streams.exchange(true)) {
    return;
  }
  bool has_waited_unflushed = false;
  Lane::for_each([&](const Lane& lane) { has_waited_unflushed |= lane.last_unflushed > 0; });
  if (has_waited_unflushed && !in_forked_child()) {
    flush("the program began to use another stream");
    finish_all_lanes();
  }
}

void set_shared(Stream stream, bool is_shared) {
  if (is_pooled(stream) && !Lane::of(stream).is_shared.exchange(is_shared) && is_shared && !is_ours()) {
    const Lock lock;
    materialise_all(
        "another library took the stream's handle", [&](const Lane& lane) { return lane.stream == stream; });
    end_epoch(Lane::of(stream));
  }
}

void before_raw_address(const c10::Storage& storage, Address use) {
  if (!storage || thread_state.is_launch_thread) {
    return;
  }
  drain_queues("the program took an address");
  if (use == Address::Transient) {
    release(storage, "its memory was asked for");
  }
  const bool is_newly_kept = use == Address::Kept && mark_escaped(storage);
  if (!storage.device().is_cuda()) {
    return;
  }
  {
    const Lock lock;
    join_other_streams(storage, [] { return true; });
    finish_joins();
    // The program may have waited for the GPU through another library, unseen by us, and go on to use the
    // memory on a stream that we do not know. Our work may also have freed that memory since.
    if (is_newly_kept) {
      finish_uses(storage);
      finish(latest_mark(Lane::current(storage.device())));
    }
  }
  finish_owed_waits();
}

void before_raw_address(const at::Tensor& tensor, Address use) {
  if (is_ordinary(tensor) && !thread_state.is_launch_thread) {
    escape(tensor, "its memory was asked for");
    before_raw_address(tensor.unsafeGetTensorImpl()->unsafe_storage(), use);
  }
}

void suspend(const char* reason) {
  {
    const Lock lock;
    materialise_all(reason, any_lane);
    Queue::free_spare_buffers();
    ++process.suspensions;
  }
  finish_owed_waits();
}

void resume() {
  end_forward_pass();
  --process.suspensions;
}

void intercept_device_guard() {
  if (c10::impl::hasDeviceGuardImpl(c10::kCUDA)) {
    c10::impl::registerDeviceGuard(c10::kCUDA, new WatchingGuard(*c10::impl::getDeviceGuardImpl(c10::kCUDA)));
  }
}

} // namespace eagerlayout
