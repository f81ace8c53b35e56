#include "ops/foreach.h"

#include "base/extensions.h"
#include "base/state.h"
#include "eval/writes.h"
#include "ops/borrowed_inputs.h"
#include "ops/lowering_cache.h"
#include "ops/op_scope.h"
#include "tensor/operands.h"
#include "tensor/waiting_sums.h"

namespace eagerlayout {
namespace {

// Whether the lists are such that eager's CUDA kernel takes them all at once. If not, it falls back to the
// ordinary ops, some of which round differently, or raises an error.
bool lists_match(const Call& call, c10::ArrayRef<c10::IValue> firsts) {
  for (size_t index = 0; index < call.count; ++index) {
    if (!call.argument(index).isList()) {
      continue;
    }
    const c10::ArrayRef<c10::IValue> items = call.argument(index).toListRef();
    if (items.size() != firsts.size()) {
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

// The reason that writing these tensors would take more launches than in eager, if there is one.
const char* why_not_written(const Call& call, c10::ArrayRef<c10::IValue> written) {
  bool can_all_wait = true;
  for (const c10::IValue& item : written) {
    const at::Tensor& tensor = item.toTensor();
    if (tensor.nbytes() != tensor.unsafeGetTensorImpl()->unsafe_storage().nbytes()) {
      return "it writes into parts of larger tensors";
    }
    can_all_wait = can_all_wait && (lazy_storage_of(tensor) || can_defer_write(tensor));
  }
  if (can_all_wait ||
      std::ranges::any_of(call.tensors, [](const at::Tensor* tensor) { return is_pending(*tensor); })) {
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

void finish(const Call& call, const Rule& rule, c10::ArrayRef<at::Tensor> results) {
  torch::jit::drop(call.stack, call.count);
  if (!rule.written) {
    call.stack.emplace_back(results);
    return;
  }
  // For these ops the kernel does that, and not autograd.
  for (const at::Tensor& written : results) {
    written.unsafeGetTensorImpl()->bump_version();
  }
}

} // namespace

bool run_foreach(const Call& call, const Rule& rule) {
  const Policy& policy = *rule.policy;
  const c10::ArrayRef<c10::IValue> firsts = call.argument(0).toListRef();
  if (firsts.empty() || !lists_match(call, firsts)) {
    call.why_unfused = "its tensors differ in dtype, device or layout";
    return false;
  }
  Elements elements(call);
  Key key;
  // The decisions own the lowerings, and another thread may empty the cache.
  std::vector<std::shared_ptr<const Decision>> decisions;
  std::vector<const Lowering*> chosen;
  for (;; decide(elements[chosen.size()], rule, key)) {
    OpScope scope(call, rule, OpScope::Lowers::Yes);
    if ((call.why_unfused = rule.written ? why_not_written(call, firsts) : nullptr)) {
      return false;
    }
    // Every guard comes before any effect. No element's effects change what another's guards test.
    while (chosen.size() < firsts.size()) {
      const Call element = elements[chosen.size()];
      if (!describe_structure(element, rule, key)) {
        call.why_unfused = element.why_unfused;
        return false;
      }
      const auto* found = rule.decisions.find(key);
      if (!found) {
        break;
      }
      const Decision& decision = contains(decisions, *found) ? **found : *decisions.emplace_back(*found);
      const auto lowering = std::ranges::find_if(
          decision.lowerings, [&](const Lowering& each) { return !each.objection(element, policy); });
      if (lowering == decision.lowerings.end()) {
        call.why_unfused = process.reporting ? why_none_applies(decision, element, policy) : nullptr;
        return false;
      }
      chosen.push_back(&*lowering);
    }
    if (chosen.size() < firsts.size()) {
      continue;
    }
    settle_waiting_sums();
    c10::SmallVector<at::Tensor, 4> results;
    for (size_t element = 0; element < chosen.size(); ++element) {
      TORCH_CHECK(
          chosen[element]->run(elements[element], policy, results),
          "eagerlayout: another thread changed an argument");
    }
    // These are the op's own reductions, which have no kernel to wait for.
    if (!waiting_sums.holders.empty()) {
      waiting_sums.clear();
      c10::SmallVector<const at::Tensor*, 8> reductions;
      std::ranges::transform(
          results, std::back_inserter(reductions), [](const at::Tensor& result) { return &result; });
      store_together(reductions);
    }
    settle_borrowed_inputs(results, call.device, policy);
    scope.commit();
    finish(call, rule, results);
    return true;
  }
}

} // namespace eagerlayout
