// All deferred work runs on a device's default stream. These keep other streams in order with it.
#pragma once

#include "runtime.h"

namespace eagerlayout {

// True on the CPU.
bool on_default_stream(c10::Device device);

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

// Whether the program has recorded an event, and so may have ordered other streams after the default one.
inline std::atomic<bool> program_uses_events = false;

// For deferred work outside the mode, where later ops on other streams pass no front that could make them
// wait.
void finish_deferred_work(c10::Device device);

// Whether any work was ever deferred on a GPU.
bool gpu_work_was_deferred();

} // namespace eagerlayout
