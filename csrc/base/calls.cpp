#include "base/calls.h"

namespace eagerlayout {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

// Protected by the GIL.
int python_calls_under_way = 0;
bool was_collecting = false;

} // namespace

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

} // namespace eagerlayout
