// All deferred work runs on a device's default stream. These keep other streams in order with it.
#pragma once

#include "base/calls.h"
#include "device/cuda_driver.h"

namespace eagerlayout {

// True on the CPU. False under a context of the program's own.
bool on_default_stream(c10::Device device);

// Whether a call that names this device would allocate on a stream that deferred work does not run on.
bool names_side_stream(c10::Device device);

// The scope of deferred work: the value's device, its default stream and clean dispatch keys. On the way out,
// the caller's stream waits for that work. Needs the Lock.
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

// Makes the current stream wait for deferred work that it has not waited for yet. The program ordered its
// streams when the op was called, which may be before the work ran. Needs the Lock.
void wait_for_deferred_work(c10::Device device);
// On every GPU.
void wait_for_deferred_work();

// Makes the host wait, for readers and writers whose streams are unknown. Under the Lock the wait is put off
// until finish_owed_waits(): the GPU may be waiting for a collective that another thread has yet to issue.
void finish_deferred_work(c10::Device device);
void finish_deferred_work();
// The front calls this after each op.
void finish_owed_waits();

// As `flag.item<bool>()`, but the wait is no error under torch.cuda.set_sync_debug_mode().
bool read_flag(const at::Tensor& flag);

bool is_default_stream_idle(c10::Device device);

// The points at which the program waited for the GPU or recorded an event. After such a point it may touch,
// on any stream, whatever its earlier ops read and wrote.
struct Synchronisations {
  std::atomic<int64_t> count = 0;
  // The count after the last such point that left values pending.
  std::atomic<int64_t> last_unflushed = 0;
};
inline Synchronisations synchronisations;

} // namespace eagerlayout
