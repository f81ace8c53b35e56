// All of the runtime's device work goes through a queue: launches of our own kernels, and calls into ATen,
// cuDNN, cuBLAS or oneDNN. Work runs on the stream that is current when it is submitted. It is either issued
// by the calling thread, or queued as a command for the device's launch thread.
//
// Invariant: work that is issued directly may overtake queued commands, but never one that uses the same
// memory. A private buffer's address is only had through resolve(), and the program's own memory has barriers
// while a command uses it: see ir/loans.h.
#pragma once

#include "base/lock.h"
#include "base/policy.h"
#include "base/report.h"
#include "base/state.h"
#include "device/lane.h"
#include "device/launch_thread.h"

namespace eagerlayout {

// A call that the calling thread issues. `run` issues its work on the current stream.
template <class Run>
struct LibraryCall {
  Run run;
  // The size of the tensors that the call reads and writes. If it is set, a large CPU call may release the
  // Lock while it runs: see run_paused().
  int64_t bytes = 0;
};
template <class Run>
LibraryCall(Run, int64_t = 0) -> LibraryCall<Run>;

// For a scope in which the runtime catches errors and goes on. A queued command's error that is thrown there
// stays owed to the program.
class ErrorsIgnored {
 public:
  ErrorsIgnored() : before_(std::exchange(thread_state.ignores_errors, true)) {}
  ~ErrorsIgnored() {
    thread_state.ignores_errors = before_;
  }

 private:
  const bool before_;
};

class Queue {
 public:
  // A device has one queue, for all its streams. Queues are never destroyed, and finding one needs no
  // Lock.
  static Queue& of(c10::Device device);
  static void for_each(c10::function_ref<void(Queue&)> visit);
  // Empties every lane's `buffers`. Needs the Lock.
  static void free_spare_buffers();

  // drain() and wait_for_all() on every queue. They take the Lock.
  static void drain_all(const char* reason);
  static void wait_for_all_queues(const char* reason);

  // Needs the Lock and a QueueScope.
  void issue(const Kernel& kernel, Grid grid, Arguments& arguments) const;
  // Returns what the call returns.
  template <class Run>
  auto issue(const LibraryCall<Run>& command) const {
    if constexpr (std::is_void_v<std::invoke_result_t<Run>>) {
      run_paused(device, command.bytes, command.run);
    } else {
      std::invoke_result_t<Run> result;
      run_paused(device, command.bytes, [&] { result = command.run(); });
      return result;
    }
  }

  // Whether the next piece of work may be queued. Raises an error that this thread is owed. Needs the Lock.
  bool accepts_commands(const Policy& policy);
  // An empty command, for which there is room. Then call publish(). These need the Lock and a QueueScope.
  Command& prepare();
  void publish();
  // For a command that cannot fail, behind no other.
  void publish_and_wait();
  // The ticket of the prepared command. Needs the Lock.
  Ticket next_ticket() const {
    return thread()->last_ticket() + 1;
  }

  bool has_issued(Ticket ticket) const {
    return ticket == 0 || thread()->issued() >= ticket;
  }
  // Returns once the command has reached the stream. A command that failed is tried again, and raises its
  // error if it fails again. `reason` is reported.
  void wait_for(Ticket ticket, const char* reason) {
    if (!has_issued(ticket) && !try_to_wait_for(ticket, reason)) {
      retry_until(ticket);
    }
  }
  // The same, but returns false if a command has failed.
  bool try_to_wait_for(Ticket ticket, const char* reason);
  // wait_for() the last command. Needs the Lock.
  void wait_for_all(const char* reason);
  // The same, but raises only an error that this thread is owed. Otherwise a failed command and those after
  // it stay queued, for whatever needs them.
  void drain(const char* reason);

  // A buffer for a kernel to write. Its memory may come late. Needs the Lock and a QueueScope.
  c10::Storage allocate(int64_t bytes);
  // Drops a dead buffer, or keeps it as a spare. Needs the Lock.
  void retire(c10::Storage storage, Lane& lane);
  // Waits for the commands that use a private storage, and makes its address valid. Needs the Lock.
  void resolve(c10::StorageImpl& storage);

  // Empty if the launch thread has not been started.
  std::vector<uint32_t> thread_ids() const {
    return thread() ? thread()->ids() : std::vector<uint32_t>();
  }

  const c10::Device device;
  // Whether a QueueScope has ever been opened on the device.
  std::atomic<bool> has_deferred_work = false;

 private:
  explicit Queue(c10::Device device) : device(device) {}

  LaunchThread* thread() const {
    return thread_.load(std::memory_order_acquire);
  }
  void start_thread();
  bool can_queue_now(const Policy& policy);
  void retry_until(Ticket ticket);
  // Whether a failure holds up a command of this thread's, and the thread has not had the error.
  bool owes_error() const;

  std::atomic<LaunchThread*> thread_ = nullptr;
  // The rest need the Lock.
  // The last ticket when the queue was last drained.
  Ticket drained_through_ = 0;
  // The commands up to this ticket are known to fit the ring.
  Ticket room_through_ = 0;
  int64_t largest_allocation_ = 0;
  // The last answer of accepts_commands(), which is likely to be the next.
  bool is_queueing_ = false;
  bool has_spare_core_ = true;
  int64_t uses_until_core_check_ = 0;
};

} // namespace eagerlayout
