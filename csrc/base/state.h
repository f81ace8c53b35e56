// State that several folders read, by owner: the process or the calling thread.
#pragma once

#include "base/common.h"

namespace eagerlayout {

struct ProcessState {
  // Whether explain() or the log is listening. Callers of report() test it first, so that nothing is
  // formatted while it is off.
  std::atomic<bool> reporting = false;
  // Whether torch.profiler is on: see device/profiler.h.
  std::atomic<bool> profiling = false;
  // While set, each op goes to the Python mode's handler, which compares our result with stock eager's.
  std::atomic<bool> verifying = false;
  // Whether any policy has a `skip` list.
  std::atomic<bool> any_skips = false;
  // Set when the program may have registered or removed an op's kernel. The next op asks Python to check.
  std::atomic<bool> kernels_may_have_changed = true;
  // While positive, every op runs as stock eager: allocations go to one of the program's memory pools, or a
  // CUDA graph capture began before the runtime started.
  std::atomic<int> suspensions = 0;
  // How many other captures are open: see dispatch/capture.h.
  std::atomic<int> captures = 0;
  // Whether any thread's current stream has ever been one other than the default.
  std::atomic<bool> uses_side_streams = false;
  // Whether any queue has started its launch thread.
  std::atomic<bool> has_launch_threads = false;
  // While set, nothing goes to a launch thread: see eagerlayout/runtime/hooks/launch_thread.py.
  std::atomic<bool> launches_inline = false;
  // Set once collectives have run on two of this process's GPUs: see dispatch/op_guards.cpp.
  std::atomic<bool> has_several_ranks = false;
  // Whether a write on the CPU is pending. Any thread may then have to perform it in the middle of its own
  // work, where it could not wait for others, so no thread pauses. Needs the Lock.
  bool has_pending_cpu_writes = false;
  // Whether a write to one of DDP's buckets may be pending or queued.
  std::atomic<bool> has_bucket_writes = false;
  // How many backward passes have begun.
  std::atomic<int64_t> backward_passes = 0;
  // For tests: the CPU has a launch thread too.
  std::atomic<bool> queues_on_cpu = false;
};
inline ProcessState process;

struct ThreadState {
  // The op that the interceptor is running, or null during a barrier or a flush. Used only in reports.
  const c10::OperatorHandle* current_op = nullptr;
  // Set while the verifier runs an op, so that the op is not verified again.
  bool inside_check = false;
  // Set while the profiler notes a tensor's address, which then needs no read barrier.
  bool only_notes_address = false;
  // The gradient that DDP's reducer is about to write to a bucket: see tensor/reducer.h.
  const c10::TensorImpl* reduced_gradient = nullptr;
  // Set during that op.
  bool writes_bucket = false;
  // While set, a kernel that is missing is compiled at once, and ATen does not stand in for it.
  bool waits_for_kernels = false;
  // See ErrorsIgnored in device/queue.h.
  bool ignores_errors = false;
  // A launch thread must never wait for the Lock, so the hooks on torch's calls ignore it.
  bool is_launch_thread = false;
};
inline constinit thread_local ThreadState thread_state;

} // namespace eagerlayout
