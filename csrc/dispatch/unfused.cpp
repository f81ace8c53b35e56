#include "dispatch/unfused.h"

#include "base/calls.h"
#include "base/lock.h"
#include "base/tensors.h"

namespace eagerlayout {
namespace {

// Before the op has run these are its arguments, and afterwards its results.
int64_t bytes_on_stack(const Call& call) {
  return bytes_among(c10::ArrayRef<const c10::IValue>(call.stack.data(), call.stack.size()).slice(call.base));
}

// Whether this is `to()` with another device, which no policy or lowering could fuse.
bool moves_data(const Call& call) {
  const auto is_elsewhere = [&](const c10::IValue& argument) {
    return argument.isDevice() && !call.is_own_device(argument.toDevice());
  };
  return call.op.schema().name() == "aten::_to_copy" &&
      std::any_of(call.stack.begin() + call.base, call.stack.end(), is_elsewhere);
}

} // namespace

int64_t bytes_among(c10::ArrayRef<const c10::IValue> values) {
  int64_t total = 0;
  for (const c10::IValue& value : values) {
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (!is_ordinary(tensor)) {
        return;
      }
      int64_t bytes = tensor.numel() > 0 ? tensor.itemsize() : 0;
      for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
        bytes *= tensor.stride(dim) == 0 ? 1 : tensor.size(dim);
      }
      total += bytes;
    });
  }
  return total;
}

void run_and_report(const Call& call, const Policy& policy, c10::function_ref<void()> run) {
  const int64_t argument_bytes = bytes_on_stack(call);
  if (call.all_ordinary && moves_data(call)) {
    call.why_unfused = "its tensors are on different devices";
  }
  run();
  // The Lock is held if the op is a finalizer's, in the middle of the runtime's own work.
  if (!call.why_unfused || Lock::held() || in_forked_child()) {
    return;
  }
  const Lock lock;
  PythonCall python;
  const c10::OperatorName& op = call.op.operator_name();
  const py::object reason = *call.why_unfused
      ? py::str(call.why_unfused)
      : policy.rules.attr("why_unfused")(op.name, op.overload_name, call.device);
  host().attr("report_unfused")(op.name, op.overload_name, reason, argument_bytes, bytes_on_stack(call));
}

void bypass_and_report(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const Call call(op, keys, *stack);
  call.why_unfused = "";
  run_and_report(call, *only_our_mode(), [&] {
    const ModeOff off;
    op.redispatchBoxed(keys.remove(c10::DispatchKey::Python), stack);
  });
}

} // namespace eagerlayout
