// All deferred work runs on a device's default stream. These keep other streams in order with it.
#pragma once

#include "runtime.h"

namespace eagerlayout {

// True on the CPU.
bool on_default_stream(c10::Device device);

// Whether a call that names this device would allocate on a stream that deferred work does not run on.
bool names_side_stream(c10::Device device);

// The scope of deferred work: the value's device, its default stream and clean dispatch keys. On the way out,
// the caller's stream waits for that work. Needs the Lock.
class OnDefaultStream {
 public:
  explicit OnDefaultStream(c10::Device device);
  ~OnDefaultStream();

 private:
  CleanDispatch dispatch_;
  std::optional<c10::Device> previous_device_;
  std::optional<c10::Stream> previous_stream_;
};

// Makes the current stream wait for deferred work that it has not waited for yet. The program ordered its
// streams when the op was called, which may be before the work ran. Needs the Lock.
void wait_for_deferred_work(c10::Device device);
// On every GPU.
void wait_for_deferred_work();

// How often the program has synchronised or recorded an event. From then on it may read what it had computed
// from any stream, without waiting.
inline std::atomic<int64_t> synchronisations = 0;

// Makes the host wait, for readers that pass no front that could make their streams wait. Best called without
// the Lock: the GPU may be waiting for a collective that another thread has yet to issue.
void finish_deferred_work(c10::Device device);

} // namespace eagerlayout
