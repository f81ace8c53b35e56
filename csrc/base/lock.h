// The runtime's global lock, and a way to release it while a CPU kernel runs.
#pragma once

#include "base/common.h"

namespace eagerlayout {

// Protects every node, lazy storage, borrowed storage and cache. Recursive.
//
// Lock order: this lock, then the GIL. A thread releases the GIL while it waits for this lock, so the holder
// may free a tensor or call Python. The lock is held while deferred work runs, and during a wait for a
// launch thread, but never around an op that the program's thread runs as stock eager.
//
// A thread that evaluates a graph on the CPU may "pause": it releases the lock while a kernel runs. To make
// that safe, each lazy storage on the CPU belongs to one thread, and threads share no pending node. A thread
// must call make_exclusive() before it changes another thread's lazy storage, or a buffer that another
// thread's graph may read.
class Lock {
 public:
  Lock();
  // Takes the lock only if no thread has it.
  explicit Lock(std::try_to_lock_t);
  ~Lock();
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;

  // Whether this thread is inside the runtime already, for example in a finalizer that the runtime triggered.
  static bool held();
  bool is_outermost() const;

  // Lets run_paused() release the lock until the outermost Lock ends. Does nothing on a nested Lock.
  void allow_pauses() const;
  // Waits until no other thread is paused, and keeps all other threads out until the outermost Lock ends.
  // Other threads run during the wait, so call this before reading any shared state.
  void make_exclusive() const;

 private:
  bool taken_ = true;
};

// For a plain storage that the runtime is about to let go of. If Python has an object for it, freeing it may
// run a finalizer, which must not find the runtime's work half done. Needs the Lock.
void keep_until_unlocked(const c10::Storage& storage);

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

// Runs `kernel`, which touches `bytes` of tensor data on `device`, and no nodes except this thread's pending
// ones. If it is a large CPU kernel and pauses are allowed, the thread releases the Lock meanwhile, and also
// the GIL, as stock eager's ops do.
void run_paused(c10::Device device, int64_t bytes, c10::function_ref<void()> kernel);

// An identifier of the calling thread, unique while that thread lives.
const void* this_thread();

// True in the child of a fork, where the interceptor is off.
bool in_forked_child();

} // namespace eagerlayout
