// All deferred work runs on a device's default stream. These functions order other streams, and the host,
// after that work.
#pragma once

#include "base/calls.h"
#include "device/cuda_driver.h"

namespace eagerlayout {

// Whether the current stream is the one that deferred work runs on. True on the CPU. False while the program
// has made a CUDA context of its own current.
bool on_default_stream(c10::Device device);

// Whether an op with this `device` argument would allocate on a stream that deferred work does not run on.
bool names_side_stream(c10::Device device);

// The GPU that an op's `device` argument names, if deferred work has run on it.
std::optional<c10::Device> gpu_in_use(c10::Device named);

// The scope in which deferred work is submitted. It makes the device and its default stream current, and is a
// CleanDispatch. When it ends, the caller's stream waits for that work. Needs the Lock.
class QueueScope {
 public:
  explicit QueueScope(c10::Device device);
  ~QueueScope();

 private:
  CleanDispatch dispatch_;
  std::optional<c10::Device> previous_device_;
  std::optional<c10::Stream> previous_stream_;
  std::optional<Gpu::Current> primary_context_;
};

// Makes the current stream wait for deferred work that it has not waited for yet. The program's own stream
// waits are not enough: they may have been issued after an op was called but before its deferred work was
// submitted. Needs the Lock.
void order_after_deferred_work(c10::Device device);
// The same on every GPU.
void order_after_deferred_work();

// Blocks the host until deferred work has finished, for readers and writers whose streams are unknown. Under
// the Lock, the wait is postponed until finish_owed_waits(), since it could deadlock: the GPU may be waiting
// for a collective that another thread has yet to issue.
void finish_deferred_work(c10::Device device);
void finish_deferred_work();
// Does the postponed wait, if this thread no longer holds the Lock. The interceptor calls this after each op.
void finish_owed_waits();

// Like `flag.item<bool>()`, but does not trigger torch.cuda.set_sync_debug_mode().
bool read_flag(const at::Tensor& flag);

// Counts the points at which the program waited for the GPU or recorded an event. After such a point the
// program may touch, on any stream, whatever its earlier ops read and wrote.
struct Synchronisations {
  std::atomic<int64_t> count = 0;
  // The count after the last such point that left values pending.
  std::atomic<int64_t> last_unflushed = 0;
};
inline Synchronisations synchronisations;

} // namespace eagerlayout
