// Hooks for the calls by which the program orders its GPU work. Eager would have issued every earlier op by
// then. So each hook either issues the deferred work too, or makes whatever could overtake that work wait for
// it.
#pragma once

#include "ops/call.h"
#include "ops/rule.h"

namespace eagerlayout {

// Before the program waits for the GPU, records an event or replays a graph. Flushes.
void before_synchronisation();

// For a call that does nothing but make the host wait for the GPU.
void report_synchronise_call();

// Before an op, which may wait for the GPU as `item()` does. A flush there would store the activations that a
// backward pass could recompute, so only a program that uses side streams is flushed. In any other program,
// only work on a raw address can overtake the default stream, and the host waits when that address is taken.
void before_op(const Call& call, const Rule& rule);

// Before an op that may be on a side stream. The program's stream ordering assumes that its earlier ops were
// issued, so this flushes, and makes the side stream wait for the deferred work. Returns whether an
// argument's device is on a side stream.
bool join_side_streams(const Call& call);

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
