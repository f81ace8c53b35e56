#include "dispatch/capture.h"

#include "base/state.h"
#include "device/queue.h"
#include "device/streams.h"
#include "dispatch/ordering.h"
#include "dispatch/stream_joins.h"
#include "eval/weight_refresh.h"
#include "ir/loans.h"
#include "ir/weight_cache.h"
#include "ir/write_barrier.h"
#include "tensor/flush.h"

namespace eagerlayout {
namespace {

constexpr char kCaptureEnded[] = "the tensor outlives a CUDA graph capture";

// Eager would have recorded this work and never run it, so it must not run once the capture has ended.
void abandon_work(Lane& lane) {
  const auto is_it = [&](const Lane& other) { return &other == &lane; };
  lane.drops_commands = true;
  const auto done = c10::make_scope_exit([&] { lane.drops_commands = false; });
  abandon_values(is_it);
  const ErrorsIgnored ignored;
  Queue::of(lane.device()).drain(kCaptureEnded);
}

} // namespace

void before_capture() {
  before_side_stream();
  {
    const Lock lock;
    materialise_all("a CUDA graph is captured", [](const Lane& lane) {
      return lane.device().is_cuda() && !lane.capture;
    });
    Queue::wait_for_all_queues("a CUDA graph is captured");
    sweep_weight_cache();
  }
  finish_all_lanes();
}

CaptureId begin_capture() {
  const Lock lock;
  const c10::impl::VirtualGuardImpl cuda(c10::kCUDA);
  const CaptureId id = capture_of(cuda.getStream(cuda.getDevice()));
  add_capture(id);
  end_forward_pass();
  return id;
}

std::vector<c10::Storage> end_capture(CaptureId id) {
  const Lock lock;
  lock.make_exclusive();
  const auto is_captured = [&](const Lane& lane) { return lane.capture == id; };
  const auto for_each_captured = [&](c10::function_ref<void(Lane&)> visit) {
    Lane::for_each([&](Lane& lane) { is_captured(lane) ? visit(lane) : void(); });
  };
  std::vector<c10::Storage> read_ahead;
  std::exception_ptr error;
  try {
    materialise_all(kCaptureEnded, is_captured);
    Queue::wait_for_all_queues(kCaptureEnded);
    // The program has joined its other streams already, and we may have added work to them since.
    for_each_captured([](Lane& lane) { follow(latest_mark(lane)); });
  } catch (const std::exception&) {
    error = std::current_exception();
    for_each_captured(abandon_work);
  }
  for_each_captured([&](Lane& lane) {
    RefreshedWeight::forget_capture(lane, read_ahead);
    lane.set_capture(0);
  });
  remove_capture(id);
  sweep_weight_cache();
  end_forward_pass();
  if (error) {
    std::rethrow_exception(error);
  }
  return read_ahead;
}

void before_replay() {
  join_own_lanes("a CUDA graph was replayed");
  // The graph passes no barrier, so it cannot go ahead of a command that has failed.
  Queue::wait_for_all_queues("a CUDA graph was replayed");
  end_forward_pass();
  if (process.reporting && active_policy()) {
    const Lock lock;
    report("fallback", "a CUDA graph replays the kernels that it captured", 0);
  }
}

void before_graph_handle() {
  {
    const Lock lock;
    materialise_all("a CUDA graph's handle was taken", any_lane);
    Queue::wait_for_all_queues("a CUDA graph's handle was taken");
    escape_gpu_memory();
  }
  finish_owed_waits();
}

} // namespace eagerlayout
