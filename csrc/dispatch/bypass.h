// Running an op with our mode off.
#pragma once

#include "base/calls.h"
#include "base/policy.h"
#include "base/state.h"
#include "device/queue.h"
#include "device/streams.h"

namespace eagerlayout {

// The scope of one intercepted op. The mode is off, so that the ops inside it are not intercepted again.
class InsideOp {
 public:
  explicit InsideOp(const c10::OperatorHandle& op) : outer_op_(std::exchange(thread_state.current_op, &op)) {}
  ~InsideOp() {
    thread_state.current_op = outer_op_;
    thread_state.writes_bucket = false;
    try {
      const ErrorsIgnored ignored;
      finish_owed_waits();
    } catch (const c10::Error&) {
      // The device has failed, which the program's next call reports.
    }
  }

 private:
  ModeOff off_;
  const c10::OperatorHandle* outer_op_;
};

// Whether every op must run as stock eager for now, on this thread.
bool runtime_is_off();
// The reason to report, if it must.
const char* why_runtime_is_off();

// Runs an op, and all that it calls, as stock eager. Our mode must be the only one.
void run_without_mode(
    const c10::OperatorHandle& op,
    c10::DispatchKeySet keys,
    torch::jit::Stack& stack,
    const char* reason);

// The same for one of `at::_ops` that returns a tensor.
template <class Op>
at::Tensor call_without_mode(Op, c10::DispatchKeySet keys, torch::jit::Stack stack, const char* reason) {
  run_without_mode(handle_of<Op>(), keys, stack, reason);
  return std::move(stack.back()).toTensor();
}

} // namespace eagerlayout
