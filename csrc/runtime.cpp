#include "torch_headers.h"

#include "runtime.h"

namespace eagerlayout {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

std::mutex mutex;
thread_local int lock_depth = 0;
bool forked = false;
// Under the GIL.
int python_calls_under_way = 0;
bool was_collecting = false;

void take_lock() {
  if (lock_depth++ == 0 && !mutex.try_lock()) {
    wait_without_gil([] { mutex.lock(); });
  }
}

void drop_lock() {
  if (--lock_depth == 0) {
    mutex.unlock();
  }
}

// A child inherits hidden tensors, so it must inherit them in a consistent state.
[[maybe_unused]] const int fork_handlers = pthread_atfork(take_lock, drop_lock, [] {
  forked = true;
  drop_lock();
});

} // namespace

Lock::Lock() {
  take_lock();
}

Lock::Lock(std::try_to_lock_t) : taken_(lock_depth == 0 && mutex.try_lock()) {
  lock_depth += taken_;
}

Lock::~Lock() {
  if (taken_) {
    drop_lock();
  }
}

bool Lock::is_outermost() const {
  return taken_ && lock_depth == 1;
}

bool Lock::held() {
  return lock_depth > 0;
}

bool in_forked_child() {
  return forked;
}

CleanDispatch::CleanDispatch()
    : keys_(
          DispatchKeySet(DispatchKey::BackendSelect),
          c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
              c10::python_ks) {}

PythonCall::PythonCall() : frame_hook_(immortal<Host>().set_eval_frame(py::none())) {
  if (python_calls_under_way++ == 0) {
    was_collecting = PyGC_Disable();
  }
}

PythonCall::~PythonCall() {
  immortal<Host>().set_eval_frame(frame_hook_);
  if (--python_calls_under_way == 0 && was_collecting) {
    PyGC_Enable();
  }
}

void report(const char* kind, const std::string& detail, int64_t bytes) {
  PythonCall python;
  host().attr("report")(kind, current_op ? c10::toString(current_op->operator_name()) : "", detail, bytes);
}

} // namespace eagerlayout
