#include "ops/lowering_cache.h"

#include "base/limits.h"
#include "base/state.h"
#include "base/tensors.h"
#include "device/profiler.h"
#include "ops/borrowed_inputs.h"
#include "ops/op_scope.h"
#include "tensor/operands.h"

namespace eagerlayout {
namespace {

// Each length of a tensor list is traced anew.
constexpr size_t kMaxTensors = 64;

enum Tag : int64_t { kNone, kTensor, kBool, kInt, kFloat, kString, kList, kDevice };

// Appends to `key` all that a lowering may depend on in this argument. Returns false for a kind of argument
// that no lowering takes.
bool add_structure(const Call& call, const c10::IValue& value, bool structural, Key& key) {
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    const bool on_host = call.is_host_scalar(tensor);
    const int64_t place = on_host ? 1 + tensor.unsafeGetTensorImpl()->is_wrapped_number() : 0;
    key.push_back(
        kTensor | static_cast<int64_t>(tensor.scalar_type()) << 8 | tensor.dim() << 16 | place << 24);
    return is_representable(tensor) && (on_host || tensor.device() == call.device);
  }
  if (value.isNone() || value.isTensor()) {
    key.push_back(kNone);
  } else if (value.isBool()) {
    key.append({kBool, structural && value.toBool()});
  } else if (value.isInt()) {
    key.append({kInt, structural ? value.toInt() : 0});
  } else if (value.isDouble()) {
    key.push_back(kFloat);
  } else if (value.isString()) {
    key.append({kString, static_cast<int64_t>(value.toStringView().size())});
    key.append(value.toStringView().begin(), value.toStringView().end());
  } else if (value.isDevice()) {
    key.append({kDevice, call.is_own_device(value.toDevice())});
  } else if (value.isList()) {
    const c10::ArrayRef<c10::IValue> items = value.toListRef();
    key.append({kList, static_cast<int64_t>(items.size())});
    return std::all_of(
        items.begin(), items.end(), [&](auto& item) { return add_structure(call, item, structural, key); });
  } else {
    return false;
  }
  return true;
}

// Describes an argument for eagerlayout.lowering.trace.Trace.bind, with exactly what add_structure() puts in
// the key.
py::object describe(const Call& call, const c10::IValue& value, bool structural) {
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    const bool wrapped = tensor.unsafeGetTensorImpl()->is_wrapped_number();
    return py::make_tuple("tensor", tensor.scalar_type(), tensor.dim(), call.is_host_scalar(tensor), wrapped);
  }
  if (value.isList()) {
    py::list items;
    for (const c10::IValue& item : value.toListRef()) {
      items.append(describe(call, item, structural));
    }
    return std::move(items);
  }
  if (value.isBool()) {
    return structural ? py::cast(value.toBool()) : py::make_tuple("number", "bool");
  }
  if (value.isInt()) {
    return structural ? py::cast(value.toInt()) : py::make_tuple("number", "int");
  }
  if (value.isDouble()) {
    return py::make_tuple("number", "float");
  }
  if (value.isDevice()) {
    return py::str(call.is_own_device(value.toDevice()) ? "same" : "other");
  }
  return value.isString() ? py::cast(value.toStringRef()) : py::none();
}

std::shared_ptr<const Decision> ask_python(const Call& call, const Rule& rule) {
  ++counters.python_calls;
  // Tracing runs the op on samples.
  const ProfiledAs row("trace_lowering");
  PythonCall python;
  py::list arguments;
  for (size_t index = 0; index < call.count; ++index) {
    arguments.append(
        has_bit(rule.unread, index) ? py::none()
                                    : describe(call, call.argument(index), has_bit(rule.structural, index)));
  }
  const c10::FunctionSchema& schema = call.op.schema();
  const py::object answer =
      rule.policy->rules.attr("decide")(schema.name(), schema.overload_name(), call.device, arguments);
  auto decision = std::make_shared<Decision>();
  for (py::handle steps : answer.attr("lowerings")) {
    decision->lowerings.emplace_back(steps);
  }
  for (py::handle steps : answer.attr("refusals")) {
    decision->refusals.emplace_back(steps);
  }
  return decision;
}

// The reason that add_structure() failed.
const char* why_undescribable(const Call& call) {
  for (const at::Tensor* tensor : call.tensors) {
    if (tensor->device() != call.device && !call.is_host_scalar(*tensor)) {
      return "its tensors are on different devices";
    }
  }
  for (const at::Tensor* tensor : call.tensors) {
    if (!is_representable(*tensor)) {
      return tensor->numel() == 0                         ? "an argument is empty"
          : static_cast<size_t>(tensor->dim()) > kMaxRank ? "an argument has too many dimensions"
          : !fits_its_storage(*tensor)                    ? "an argument's storage has been shrunk"
                                                          : "no fused kernel takes these dtypes";
    }
  }
  return "no fused kernel takes a complex number or a generator";
}

// The paths through a lowering differ in their branches, so only the call's own path gets as far as a guard
// with a reason.
const char* why_none_applies(const Decision& decision, const Call& call, const Policy& policy) {
  for (const std::vector<Lowering>* paths : {&decision.lowerings, &decision.refusals}) {
    for (const Lowering& path : *paths) {
      if (const Step* guard = path.objection(call, policy); guard && guard->reason) {
        return guard->reason;
      }
    }
  }
  return "another thread changed an argument";
}

} // namespace

bool run_decision(
    std::shared_ptr<const Decision> decision,
    const Call& call,
    const Policy& policy,
    c10::SmallVectorImpl<at::Tensor>& results) {
  const auto applies = [&](const Lowering& lowering) { return lowering.run(call, policy, results); };
  if (std::ranges::any_of(decision->lowerings, applies)) {
    return true;
  }
  if (process.reporting) {
    call.why_unfused = why_none_applies(*decision, call, policy);
  }
  return false;
}

bool describe_structure(const Call& call, const Rule& rule, Key& key) {
  key = {
      call.device.is_cuda() ? call.device.index() : -1,
      static_cast<int64_t>(c10::get_default_dtype_as_scalartype())};
  for (size_t index = 0; index < call.count; ++index) {
    if (!has_bit(rule.unread, index) &&
        !add_structure(call, call.argument(index), has_bit(rule.structural, index), key)) {
      call.why_unfused = process.reporting ? why_undescribable(call) : nullptr;
      return false;
    }
  }
  return true;
}

void decide(const Call& call, const Rule& rule, IntArrayRef key) {
  std::shared_ptr<const Decision> decision = ask_python(call, rule);
  const Lock lock;
  rule.decisions.remember(key, std::move(decision), limits.decisions_per_op);
}

bool run_lowerings(const Call& call, const Rule& rule) {
  if (call.tensors.size() > kMaxTensors) {
    call.why_unfused = "it has too many inputs for one kernel";
    return false;
  }
  Key key;
  if (!describe_structure(call, rule, key)) {
    return false;
  }
  c10::SmallVector<at::Tensor, 4> results;
  for (;; decide(call, rule, key)) {
    OpScope scope(call, rule, OpScope::Lowers::Yes);
    const auto* found = rule.decisions.find(key);
    if (!found) {
      continue;
    }
    if (!run_decision(*found, call, *rule.policy, results)) {
      return false;
    }
    settle_borrowed_inputs(results, call.device, *rule.policy);
    scope.commit(results);
    return true;
  }
}

} // namespace eagerlayout
