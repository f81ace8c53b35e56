// The one lock, and the way to run a CPU kernel outside it.
#pragma once

#include "base/common.h"

namespace eagerlayout {

// Guards every node, cell, watch and cache. Recursive.
//
// Lock order: this lock, then the GIL. A thread that must wait for it gives up the GIL meanwhile, so the
// holder may drop a tensor or call Python. It is never held around an op that the program itself asked for.
//
// A holder that evaluates a graph on the CPU may pause, and let other threads in while a kernel runs. Each
// CPU cell therefore belongs to one thread, and threads share no pending node. Whoever must change another
// thread's cell, or a buffer that its graph may read, first calls make_exclusive().
class Lock {
 public:
  Lock();
  // Takes the lock only if no thread has it.
  explicit Lock(std::try_to_lock_t);
  ~Lock();
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;

  // Whether this thread is inside the runtime already, say in a finalizer that the runtime set off.
  static bool held();
  bool is_outermost() const;

  // Lets this thread pause until the outermost Lock ends. Does nothing in a nested one.
  void allow_pauses() const;
  // Waits until no other thread is paused, and keeps them all out until the outermost Lock ends. Other
  // threads run during the wait, so call it before reading any shared state.
  void make_exclusive() const;

 private:
  bool taken_ = true;
};

// Calls `wait`, and gives up the GIL meanwhile if this thread has it.
template <class Wait>
void wait_without_gil(Wait wait) {
  PyThreadState* state = Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  std::exception_ptr error;
  try {
    wait();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  // Not in a destructor: a daemon thread that wakes after Python has ended is unwound from here.
  if (state) {
    PyEval_RestoreThread(state);
  }
  if (error) {
    std::rethrow_exception(error);
  }
}

// Runs `kernel`, which touches `bytes` of tensors on `device`, and no node but this thread's pending ones. If
// that keeps the host busy, and the Lock allows it, the thread pauses: it gives up the Lock and the GIL, as
// eager's ops do.
void run_paused(c10::Device device, int64_t bytes, c10::function_ref<void()> kernel);

// Names the calling thread for as long as it lives.
const void* this_thread();

// True in the child of a fork, where the front is off.
bool in_forked_child();

} // namespace eagerlayout
