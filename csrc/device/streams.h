// Orders other streams, and the host, after the runtime's work on a lane.
//
// When the program records an event or waits for a stream, that lane is flushed, so the program's own
// ordering covers most of our work. It does not cover a later copy into eager's layout, or a wait that the
// program made through another library. So we keep marks, which name points in a lane's work, and a stream
// can "follow" a mark: wait for that work on the GPU. A plain storage's record has the marks of its uses: see
// ir/stream_sharing.h.
#pragma once

#include "base/calls.h"
#include "device/cuda_driver.h"
#include "device/lane.h"

namespace eagerlayout {

// Whether the device's default stream is current. True on the CPU. False while the program has made a CUDA
// context of its own current.
bool on_default_stream(c10::Device device);

// Whether the stream is one of torch's own side streams. The id of an ExternalStream is its handle, which is
// even.
inline bool is_pooled(c10::Stream stream) {
  return stream.id() % 2 != 0;
}

// The lane for an op that is called now. Null if the op must run as stock eager: the stream is another
// library's, which could destroy it or capture it unseen, or the context is not the primary one.
Lane* lane_for_ops(c10::Device device);

// Whether the lane's stream is the current one of its device.
bool is_current(const Lane& lane);

// The capture that records the stream's work, or zero. All failed captures give one other value.
CaptureId capture_of(c10::Stream stream);

// The captures in which ops are optimised. These need the Lock.
void add_capture(CaptureId id);
void remove_capture(CaptureId id);

// Whether an op with this `device` argument would allocate on a stream that has no lane for ops.
bool names_foreign_stream(c10::Device device);

// The GPU that an op's `device` argument names, if deferred work has run on it.
std::optional<c10::Device> gpu_in_use(c10::Device named);

// The scope in which deferred work is submitted. It makes the lane's device and stream current, and hides the
// ops inside from autograd, autocast and modes. Needs the Lock.
class QueueScope {
 public:
  explicit QueueScope(Lane& lane);
  ~QueueScope();

 private:
  CleanDispatch dispatch_;
  std::optional<c10::Device> previous_device_;
  std::optional<c10::Stream> previous_stream_;
  std::optional<Gpu::Current> primary_context_;
  std::optional<RelaxedCapture> relaxed_;
};

// Marks the work that has been submitted to the lane, without adding any. Needs the Lock.
Mark latest_mark(Lane& lane);

// Ends the lane's epoch, so that following an earlier mark waits for nothing after this point. Needs the
// Lock.
void end_epoch(Lane& lane);

// Makes the current stream of the mark's device wait for the marked work. Needs the Lock.
void follow(Mark mark);

// Blocks the host until the marked work has finished, for readers and writers whose streams are unknown.
// Under the Lock, the wait is postponed until finish_owed_waits(), since it could deadlock: the GPU may be
// waiting for a collective that another thread has yet to issue. A capture's work is not waited for.
void finish(Mark mark);
// finish() for each lane's latest mark. Takes the Lock.
void finish_all_lanes();
// Does the postponed waits, if this thread no longer holds the Lock. The interceptor calls this after each
// op.
void finish_owed_waits();

// Like `flag.item<bool>()`, but does not trigger torch.cuda.set_sync_debug_mode(). Not inside a capture.
bool read_flag(const at::Tensor& flag);

// A capture cannot time cuDNN's algorithms, and its warm-up may have timed them only for other layouts or on
// another thread. Inside one, this turns `cudnn.benchmark` off for a scope. cuDNN still uses what it has
// timed.
class NoBenchmarksInCapture {
 public:
  explicit NoBenchmarksInCapture(c10::Device device);
  ~NoBenchmarksInCapture();

 private:
  const bool was_on_;
};

} // namespace eagerlayout
