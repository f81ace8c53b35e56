// The calls by which the program orders its GPU work. Eager has issued every earlier op by then, so each must
// either issue the deferred work too or make whoever could overtake it wait.
#pragma once

#include "ops/call.h"
#include "ops/rule.h"

namespace eagerlayout {

// Before the program waits for the GPU, records an event or replays a graph. Flushes.
void before_synchronisation();

// Before an op, which may wait for the GPU as `item()` does. Flushing there would store the activations that
// a backward pass recomputes, so it is done only in a program that uses other streams. In any other, only a
// raw address can overtake the default stream, and the host waits when one is taken.
void before_op(const Call& call, const Rule& rule);

// Before an op that may be on a side stream. The program ordered its streams by the ops that it called, so
// whatever those left undone is issued and waited for. Returns whether an argument is on such a stream.
bool join_side_streams(const Call& call);

// Before any thread's current stream becomes one other than the default.
void before_side_stream();

// What becomes of an address that Python takes.
enum class Address {
  // It is compared, or passed to a kernel on the current stream, and forgotten.
  Transient,
  // It may be written through at any time, on any stream.
  Kept,
};
void before_raw_address(const at::Tensor& tensor, Address use);
void before_raw_address(const c10::Storage& storage, Address use);

// Starts a stretch in which everything runs as stock eager, and no tensor is lazy.
void suspend(const char* reason);
void resume();

// From now on sees the events and streams of torch.Event, torch.Stream, torch.accelerator and autograd, which
// all reach CUDA through c10's device guard.
void intercept_device_guard();

} // namespace eagerlayout
