#include "ops/foreach.h"

#include "base/extensions.h"
#include "base/limits.h"
#include "base/tensors.h"
#include "eval/writes.h"
#include "ir/write_barrier.h"
#include "ops/borrowed_inputs.h"
#include "ops/fallback.h"
#include "ops/lowering_cache.h"
#include "ops/op_scope.h"
#include "tensor/operands.h"
#include "tensor/waiting_sums.h"

namespace eagerlayout {
namespace {

// Whether a scalar is complex or overflows float32. Eager's CUDA kernel then raises before it writes any
// tensor.
bool may_not_convert(const c10::IValue& item) {
  return item.isComplexDouble() ||
      (item.isDouble() && std::isfinite(item.toDouble()) &&
       std::abs(item.toDouble()) > std::numeric_limits<float>::max());
}

// Whether the lists are such that eager's CUDA kernel takes them all at once. If not, it falls back to the
// ordinary ops, some of which round differently, or raises an error.
bool lists_match(const Call& call, c10::ArrayRef<c10::IValue> firsts) {
  for (size_t index = 0; index < call.count; ++index) {
    if (!call.argument(index).isList()) {
      continue;
    }
    const c10::ArrayRef<c10::IValue> items = call.argument(index).toListRef();
    if (items.size() != firsts.size() || std::ranges::any_of(items, may_not_convert)) {
      return false;
    }
    for (size_t i = 0; i < items.size() && items[i].isTensor(); ++i) {
      const at::Tensor &tensor = items[i].toTensor(), &first = firsts[i].toTensor();
      if (!tensor.defined() || tensor.dtype() != call.tensors[0]->dtype() || tensor.device() != call.device ||
          !tensor.is_non_overlapping_and_dense() || tensor.sizes() != first.sizes() ||
          !same_layout(first.sizes(), tensor.strides(), first.strides())) {
        return false;
      }
    }
  }
  return true;
}

bool is_whole_storage(const at::Tensor& tensor) {
  return tensor.nbytes() == tensor.unsafeGetTensorImpl()->unsafe_storage().nbytes();
}

// Whether the result, or the state after an error, would show that the elements are not taken in order.
bool depends_on_order(const Call& call, c10::ArrayRef<c10::IValue> written) {
  const bool has_shared =
      call.count > 1 && call.argument(1).isTensor() && call.argument(1).toTensor().defined();
  return std::ranges::any_of(written, [&](const c10::IValue& item) {
    const at::Tensor& tensor = item.toTensor();
    return (tensor.is_inference() && !c10::InferenceMode::is_enabled()) ||
        (has_shared && share_storage(tensor, call.argument(1).toTensor()));
  });
}

// The reason that writing these elements would take more launches than in eager, if there is one.
const char*
why_not_written(const Call& call, c10::ArrayRef<c10::IValue> written, c10::ArrayRef<size_t> elements) {
  const auto can_wait = [&](size_t element) {
    const at::Tensor& tensor = written[element].toTensor();
    return lazy_storage_of(tensor) || can_defer_write(tensor);
  };
  // Another storage may have the same memory, where the CPU's kernel would see the write for a later element.
  const auto is_foreign = [&](size_t element) {
    const at::Tensor& tensor = written[element].toTensor();
    return !lazy_storage_of(tensor) &&
        !can_protect(
            record_of(tensor), *tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
  };
  if (std::ranges::all_of(elements, can_wait) ||
      (std::ranges::any_of(call.tensors, [](const at::Tensor* tensor) { return is_pending(*tensor); }) &&
       (call.device.is_cuda() || std::ranges::none_of(elements, is_foreign)))) {
    return nullptr;
  }
  return extension_may_keep_addresses()
      ? "a C++ extension may have kept the address of a tensor that it writes"
      : "a tensor that it writes has an alias, or its address has been taken";
}

// The call for one element of the lists.
class Elements {
 public:
  explicit Elements(const Call& whole)
      : whole_(whole), stack_(whole.stack.begin() + whole.base, whole.stack.end()) {}

  // Valid until the next is made.
  Call operator[](size_t element) {
    for (size_t index = 0; index < whole_.count; ++index) {
      if (whole_.argument(index).isList()) {
        stack_[index] = whole_.argument(index).toListRef()[element];
      }
    }
    return {whole_.op, whole_.keys, stack_};
  }

 private:
  const Call& whole_;
  torch::jit::Stack stack_;
};

// Lowers the chosen elements in order, up to the first that has no lowering, and appends one result for each.
void lower(
    const Call& call,
    const Rule& rule,
    c10::ArrayRef<size_t> chosen,
    c10::SmallVectorImpl<at::Tensor>& results) {
  const Policy& policy = *rule.policy;
  Elements elements(call);
  Key key;
  for (bool is_undecided = true; std::exchange(is_undecided, false);) {
    OpScope scope(call, rule, OpScope::Lowers::Yes);
    if (results.empty() && rule.written) {
      call.why_unfused = why_not_written(call, call.argument(0).toListRef(), chosen);
    }
    settle_waiting_sums();
    const size_t earlier = results.size();
    while (results.size() < chosen.size() && !call.why_unfused) {
      const Call element = elements[chosen[results.size()]];
      if (!describe_structure(element, rule, key)) {
        call.why_unfused = element.why_unfused;
        break;
      }
      const auto* found = rule.decisions.find(key);
      if ((is_undecided = !found)) {
        break;
      }
      if (!run_decision(*found, element, policy, results)) {
        call.why_unfused = element.why_unfused;
        break;
      }
    }
    // These are the op's own reductions, which have no kernel to wait for.
    if (!waiting_sums.holders.empty() && !rule.written) {
      waiting_sums.clear();
      c10::SmallVector<const at::Tensor*, 8> reductions;
      for (const at::Tensor& result : results) {
        reductions.push_back(&result);
      }
      store_together(reductions);
    }
    if (results.size() > earlier) {
      settle_borrowed_inputs(results, call.device, policy);
    }
    scope.commit();
    if (is_undecided) {
      decide(elements[chosen[results.size()]], rule, key);
    }
  }
}

// Runs the op's own kernel on some of the elements. Returns its results, if it has any.
std::vector<at::Tensor> run_own_kernel(const Call& call, const Rule& rule, c10::ArrayRef<size_t> elements) {
  torch::jit::Stack stack(call.stack.begin() + call.base, call.stack.end());
  for (c10::IValue& argument : stack) {
    if (argument.isList()) {
      c10::impl::GenericList some(argument.toList().elementType());
      some.reserve(elements.size());
      for (const size_t element : elements) {
        some.push_back(argument.toListRef()[element]);
      }
      argument = std::move(some);
    }
  }
  run_on_aliases(Call(call.op, call.keys, stack), rule);
  return rule.written ? std::vector<at::Tensor>() : stack.back().toTensorVector();
}

// These ops' kernels do that, and not autograd. The GPU's for a lerp by scalars forget to, and a program may
// rely on it.
void bump_versions(const Call& call, c10::ArrayRef<at::Tensor> written) {
  const c10::OperatorName& op = call.op.operator_name();
  if (!call.device.is_cuda() || op.name != "aten::_foreach_lerp_" || op.overload_name == "List") {
    for (const at::Tensor& tensor : written) {
      tensor.unsafeGetTensorImpl()->bump_version();
    }
  }
}

} // namespace

bool run_foreach(const Call& call, const Rule& rule) {
  const c10::ArrayRef<c10::IValue> firsts = call.argument(0).toListRef();
  if (firsts.empty() || !lists_match(call, firsts)) {
    call.why_unfused = "its tensors differ in dtype, device or layout, or a scalar does not fit float32";
    return false;
  }
  // Parts of one storage could not stay pending, and the order of the elements might matter.
  const auto is_part = [](const at::Tensor* tensor) {
    return tensor->dim() > 0 && !is_whole_storage(*tensor);
  };
  const auto is_written_part = [](const c10::IValue& item) { return !is_whole_storage(item.toTensor()); };
  if (rule.written &&
      (std::ranges::any_of(firsts, is_written_part) ||
       (call.device.is_cpu() && std::ranges::any_of(call.tensors, is_part)))) {
    call.why_unfused = "its tensors are parts of larger ones";
    return false;
  }
  if (rule.written && depends_on_order(call, firsts)) {
    call.why_unfused = "it writes memory that it also reads";
    return false;
  }
  c10::SmallVector<size_t, 256> large, others;
  for (size_t element = 0; element < firsts.size(); ++element) {
    const bool is_large = rule.policy->force || firsts[element].toTensor().numel() >= limits.foreach_elements;
    (is_large ? large : others).push_back(element);
  }
  c10::SmallVector<at::Tensor, 4> lowered;
  if (!large.empty()) {
    lower(call, rule, large, lowered);
  }
  if (lowered.empty()) {
    return false;
  }
  if (rule.written) {
    bump_versions(call, lowered);
  }
  others.append(large.begin() + lowered.size(), large.end());
  std::vector<at::Tensor> rest =
      others.empty() ? std::vector<at::Tensor>() : run_own_kernel(call, rule, others);
  std::vector<at::Tensor> results(rule.written ? 0 : firsts.size());
  for (size_t i = 0; i < results.size(); ++i) {
    const bool is_lowered = i < lowered.size();
    results[is_lowered ? large[i] : others[i - lowered.size()]] =
        std::move(is_lowered ? lowered[i] : rest[i - lowered.size()]);
  }
  torch::jit::drop(call.stack, call.count);
  if (!rule.written) {
    call.stack.emplace_back(std::move(results));
  }
  return true;
}

} // namespace eagerlayout
