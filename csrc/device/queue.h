// All of the runtime's device work is submitted to a queue as commands: launches of our own kernels, and
// calls into ATen, cuDNN, cuBLAS or oneDNN. A queue names the stream that the work runs on, and owns the
// memory that only one stream may use. Commands run in order, on the calling thread, before submit() returns.
//
// An op that the runtime leaves entirely to torch may run on any stream, and so is no command.
#pragma once

#include "base/lock.h"
#include "base/report.h"
#include "device/buffer_cache.h"
#include "device/kernel.h"

namespace eagerlayout {

struct KernelLaunch {
  const Kernel& kernel;
  Grid grid;
  Arguments& arguments;
};

// A call into ATen or another library. `run` issues its work on the current stream, which must be the
// queue's.
template <class Run>
struct LibraryCall {
  Run run;
  // The size of the tensors that the call reads and writes. If it is set, a large CPU call may release the
  // Lock while it runs: see run_paused().
  int64_t bytes = 0;
};
template <class Run>
LibraryCall(Run, int64_t = 0) -> LibraryCall<Run>;

// Scratch memory in which the thread blocks of a split reduction combine their partial results. It also has a
// counter for each tile of x, which every kernel leaves at zero. Launches on one stream do not overlap, so
// they can share one workspace.
struct Workspace {
  static constexpr int64_t kCounters = 1 << 15;
  static constexpr int64_t kCounterBytes = kCounters * sizeof(int32_t);
  static constexpr int64_t kPartialBytes = 8 << 20;

  // Device addresses.
  int64_t counters = 0, partials = 0;
};

class Queue {
 public:
  // A device has one queue, for its default stream. Queues are never destroyed, and finding one needs no
  // Lock.
  static Queue& of(c10::Device device);
  static void for_each(c10::function_ref<void(Queue&)> visit);
  // Empties every queue's `buffers`. Needs the Lock.
  static void free_spare_buffers();

  // Needs the Lock and a QueueScope.
  void submit(const KernelLaunch& command);

  // Returns what the call returns.
  template <class Run>
  auto submit(const LibraryCall<Run>& command) const {
    if constexpr (std::is_void_v<std::invoke_result_t<Run>>) {
      run_paused(stream.device(), command.bytes, command.run);
    } else {
      std::invoke_result_t<Run> result;
      run_paused(stream.device(), command.bytes, [&] { result = command.run(); });
      return result;
    }
  }

  // Allocated on first use. Needs the Lock.
  Workspace workspace();

  const c10::Stream stream;
  // Needs the Lock.
  BufferCache buffers;
  // Whether a QueueScope has ever been opened for this queue. If so, other streams may have work to wait for.
  std::atomic<bool> has_deferred_work = false;

 private:
  explicit Queue(c10::Device device);

  // `stream` as a CUstream.
  void* const handle_;
  Workspace workspace_;
};

} // namespace eagerlayout
