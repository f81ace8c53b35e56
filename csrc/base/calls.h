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

// Holds the GIL for a call into the package. The garbage collector is off meanwhile, so that the program's
// finalizers do not run in the middle of ours, and so is torch.compile's hook, which would trace our frames.
class PythonCall {
 public:
  PythonCall();
  ~PythonCall();

 private:
  CleanDispatch dispatch_;
  py::gil_scoped_acquire gil_;
  py::object frame_hook_;
};

// The package's side of the runtime: an eagerlayout.native.interface.Host.
struct Host {
  py::object object, set_eval_frame;
};
inline py::object& host() {
  return immortal<Host>().object;
}

} // namespace eagerlayout
