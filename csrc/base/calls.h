// Calls from the extension into ATen and into the Python package.
#pragma once

#include "base/common.h"

namespace eagerlayout {

// Runs our own ATen calls with no autograd, autocast, functorch or dispatch mode, whatever the caller had.
class CleanDispatch {
 public:
  CleanDispatch();

 private:
  c10::impl::ForceDispatchKeyGuard keys_;
};

// The dispatcher's handle for one of `at::_ops`.
template <class Op>
const c10::OperatorHandle& handle_of() {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name);
  return op;
}

// Calls an op that has no C++ function and returns one tensor.
template <class... Arguments>
at::Tensor call_op(const char* name, Arguments&&... arguments) {
  torch::jit::Stack stack;
  torch::jit::push(stack, std::forward<Arguments>(arguments)...);
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(stack);
  return std::move(stack[0]).toTensor();
}

// Holds the GIL for a call into the Python package. Meanwhile it turns off the garbage collector, so that the
// program's finalizers do not run inside the runtime, and torch.compile's frame hook, which would trace the
// package's own functions.
class PythonCall {
 public:
  PythonCall();
  ~PythonCall();

 private:
  CleanDispatch dispatch_;
  py::gil_scoped_acquire gil_;
  py::object frame_hook_;
};

// What the runtime calls in Python. `object` is an eagerlayout.native.interface.Host, and `set_eval_frame`
// swaps torch.compile's frame hook.
struct Host {
  py::object object, set_eval_frame;
};
inline py::object& host() {
  return immortal<Host>().object;
}

} // namespace eagerlayout
