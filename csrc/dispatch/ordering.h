// Hooks for the calls by which the program orders its GPU work. Eager would have issued every earlier op by
// then. So each hook either issues the deferred work too, or makes whatever could overtake that work wait for
// it.
#pragma once

#include "device/lane.h"
#include "ops/call.h"
#include "ops/rule.h"

namespace eagerlayout {

// Before the program waits for the lanes' streams, or records an event on them. Flushes them.
void before_synchronisation(Lanes lanes);
// The same for one stream.
void before_synchronisation(c10::Stream stream);
// The same for all but those that a capture records.
void before_device_synchronisation();

// Before a stream waits for an event.
void before_stream_waits(c10::Stream stream);

// For a call that does nothing but make the host wait for the GPU.
void report_synchronise_call();

// Before an op, which may wait for the GPU as `item()` does. A flush there would store the activations that a
// backward pass could recompute, so only a program that uses side streams is flushed. In any other program,
// only work on a raw address can overtake the default stream, and the host waits when that address is taken.
void before_op(const Call& call, const Rule& rule);

// Says whether another library has, or is about to get, a stream's handle.
void set_shared(c10::Stream stream, bool is_shared);

// Before any thread's current stream becomes one other than the default.
void before_side_stream();

// How Python uses a raw address that it takes.
enum class Address {
  // It is compared, or passed to a kernel on the current stream, and forgotten.
  Transient,
  // It may be written through at any time, on any stream.
  Kept,
};
void before_raw_address(const at::Tensor& tensor, Address use);
void before_raw_address(const c10::Storage& storage, Address use);

// Materialises every tensor, and runs every op as stock eager until the matching resume().
void suspend(const char* reason);
void resume();

// Wraps c10's CUDA device guard, to observe the events and streams of torch.Event, torch.Stream,
// torch.accelerator and autograd.
void intercept_device_guard();

} // namespace eagerlayout
