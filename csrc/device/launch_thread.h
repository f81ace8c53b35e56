// A thread that issues one device's commands in order, and the ring through which it gets them.
//
// A caller may wait for the thread while holding the Lock, so the thread must never take it. Nor may it run
// the program's Python, which could free a lazy tensor: see eagerlayout/runtime/hooks/launch_thread.py.
// A command that throws stalls the thread: that command and all later ones stay in the ring until resume().
#pragma once

#include "device/command.h"

namespace eagerlayout {

// For tests: a sleep before each command, so that work which overtakes the queue does so every time.
inline std::atomic<int64_t> launch_delay_microseconds = 0;

// Never destroyed.
class LaunchThread {
 public:
  explicit LaunchThread(c10::Device device);

  // The next three need the Lock.
  Ticket last_ticket() const {
    return last_ticket_;
  }
  // The command that publish() will hand over. Its ticket's predecessor by kCapacity must have been issued.
  Command& next() {
    return at(last_ticket_ + 1);
  }
  void publish();

  Ticket issued() const {
    return issued_.load(std::memory_order_acquire);
  }
  bool is_stalled() const {
    return is_stalled_.load(std::memory_order_acquire);
  }
  bool is_awake() const {
    return !is_asleep_.load(std::memory_order_relaxed) && !is_stalled();
  }
  // Waits, without the GIL, until the ticket's command has been issued. False if the thread stalls first.
  bool wait_for(Ticket ticket) const;

  // Whether this thread and the calling one may run on different cores.
  bool has_own_core() const;
  // The numbers by which a GPU trace may name this thread.
  std::vector<uint32_t> ids() const {
    return {static_cast<uint32_t>(handle_), native_id_};
  }

  // The rest need the Lock, and a stalled thread.
  std::exception_ptr error() const {
    return error_;
  }
  // The failed command and all after it.
  std::vector<Command*> backlog();
  // The failed command, and those that depend on it. Empty if a live storage awaits a result of theirs, or
  // the program has yet to see the error for one of them.
  std::vector<Command*> abandoned_commands();
  // Tries the failed command again.
  void resume();

  // The driver queues about as many launches.
  static constexpr Ticket kCapacity = 1024;

 private:
  Command& at(Ticket ticket) {
    return ring_[ticket % kCapacity];
  }
  void serve(const Gpu* gpu);
  Ticket await_commands(Ticket issued);
  void stall();
  void wake();

  // Each group is written by one side, and has cache lines of its own.
  alignas(128) Ticket last_ticket_ = 0;
  alignas(128) std::atomic<Ticket> published_ = 0;
  alignas(128) std::atomic<Ticket> issued_ = 0;
  alignas(128) std::atomic<bool> is_asleep_ = false, is_stalled_ = false;
  std::exception_ptr error_;
  std::mutex mutex_;
  std::condition_variable woken_;
  const c10::Device device_;
  pthread_t handle_;
  std::atomic<uint32_t> native_id_ = 0;
  alignas(128) std::array<Command, kCapacity> ring_;
};

} // namespace eagerlayout
