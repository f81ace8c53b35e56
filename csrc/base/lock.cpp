#include "base/lock.h"

#include "base/state.h"

#include <ATen/Parallel.h>
namespace eagerlayout {
namespace {

// A kernel that touches fewer bytes takes less time than handing the Lock to a waiting thread and back.
constexpr int64_t kMinPausedBytes = 16 << 10;

// One thread's hold on the Lock.
struct Holder {
  int depth = 0;
  bool may_pause = false, is_paused = false, is_exclusive = false;
};
thread_local Holder holder;

std::mutex mutex;
// Protected by the mutex. No new pause starts while a thread waits in make_exclusive(), so that the waiting
// thread is not starved.
int paused_threads = 0, threads_wanting_exclusion = 0;
std::condition_variable& none_paused = *new std::condition_variable;
bool forked = false;
// Protected by the mutex.
std::vector<c10::Storage>& kept_until_unlocked = *new std::vector<c10::Storage>;

void lock_mutex() {
  if (!mutex.try_lock()) {
    wait_without_gil([] { mutex.lock(); });
  }
}

void take_lock() {
  if (holder.depth++ == 0) {
    lock_mutex();
  }
}

void drop_lock() {
  if (--holder.depth == 0) {
    holder.may_pause = holder.is_exclusive = false;
    const std::vector<c10::Storage> freed_after_unlocking = std::exchange(kept_until_unlocked, {});
    mutex.unlock();
  }
}

void exclude_others() {
  holder.is_exclusive = true;
  // Once Python has ended, a paused daemon thread may never resume.
  if (paused_threads == 0 || holder.is_paused || !Py_IsInitialized()) {
    return;
  }
  ++threads_wanting_exclusion;
  wait_without_gil([] {
    std::unique_lock<std::mutex> lock(mutex, std::adopt_lock);
    none_paused.wait(lock, [] { return paused_threads == 0; });
    lock.release();
  });
  --threads_wanting_exclusion;
}

// A forked child inherits lazy tensors, so no other thread may be changing them during the fork.
[[maybe_unused]] const int fork_handlers = pthread_atfork(
    [] {
      take_lock();
      exclude_others();
    },
    drop_lock,
    [] {
      forked = true;
      drop_lock();
    });

} // namespace

Lock::Lock() {
  take_lock();
}

Lock::Lock(std::try_to_lock_t) : taken_(holder.depth == 0 && mutex.try_lock()) {
  holder.depth += taken_;
}

Lock::~Lock() {
  if (taken_) {
    drop_lock();
  }
}

bool Lock::is_outermost() const {
  return taken_ && holder.depth == 1;
}

bool Lock::held() {
  return holder.depth > 0;
}

void Lock::allow_pauses() const {
  holder.may_pause |= is_outermost() && !holder.is_paused;
}

void Lock::make_exclusive() const {
  exclude_others();
}

void keep_until_unlocked(const c10::Storage& storage) {
  if (storage && storage.unsafeGetStorageImpl()->pyobj_slot()->load_pyobj()) {
    kept_until_unlocked.push_back(storage);
  }
}

void run_paused(c10::Device device, int64_t bytes, c10::function_ref<void()> kernel) {
  // The parent's OpenMP threads are gone, and a parallel loop would wait for them for ever. Eager would have
  // done this work in the parent.
  if (const int threads = in_forked_child() ? at::get_num_threads() : 1; threads > 1) {
    at::set_num_threads(1);
    const auto restore = c10::make_scope_exit([&] { at::set_num_threads(threads); });
    return kernel();
  }
  if (!device.is_cpu() || bytes < kMinPausedBytes || !holder.may_pause || holder.is_exclusive ||
      threads_wanting_exclusion > 0 || process.has_pending_cpu_writes) {
    return kernel();
  }
  const Holder before = std::exchange(holder, {.is_paused = true});
  ++paused_threads;
  mutex.unlock();
  const auto resume = [&] {
    lock_mutex();
    holder = before;
    if (--paused_threads == 0 && threads_wanting_exclusion > 0) {
      none_paused.notify_all();
    }
  };
  // Retake the GIL before the mutex: at exit, Python stops a daemon thread for good when it asks for the GIL,
  // and the thread must not hold the mutex then.
  try {
    wait_without_gil(kernel);
  } catch (...) {
    resume();
    throw;
  }
  resume();
}

const void* this_thread() {
  return &holder;
}

bool in_forked_child() {
  return forked;
}

} // namespace eagerlayout
