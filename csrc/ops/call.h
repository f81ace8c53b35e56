// One intercepted call of an op: its boxed arguments, and a summary of the tensors among them.
#pragma once

#include "fusion/kernel_graph.h"

namespace eagerlayout {

// Calls `visit(tensor)` for the defined tensors in an argument or result.
template <class Visit>
void for_each_tensor(const c10::IValue& value, Visit&& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) {
      visit(value.toTensor());
    }
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) {
      if (item.isInt()) {
        break;
      }
      for_each_tensor(item, visit);
    }
  }
}

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

struct Call {
  Call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack& stack);

  c10::IValue& argument(size_t index) const {
    return stack[base + index];
  }
  // The dispatch keys below the interceptor.
  c10::DispatchKeySet keys_below() const {
    return keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::Python);
  }
  // Runs the op's own kernel on what is on the stack.
  void redispatch() const;
  // Replaces the arguments by the results.
  void finish(at::Tensor result) const;
  // The same for several results, which are moved from.
  void finish(std::span<at::Tensor> results) const;
  // The newest forward pass that an argument descends from. Needs the Lock.
  Pass pass() const;
  // Whether a `device` argument, which may have no index, names the call's device.
  bool is_own_device(c10::Device named) const;
  // Whether the tensor acts as a scalar: a wrapped Python number, or a 0-dim CPU tensor in a GPU op.
  bool is_host_scalar(const at::Tensor& tensor) const {
    return tensor.dim() == 0 && tensor.is_cpu() &&
        (!device.is_cpu() || tensor.unsafeGetTensorImpl()->is_wrapped_number());
  }

  const c10::OperatorHandle& op;
  const c10::DispatchKeySet keys;
  torch::jit::Stack& stack;
  // The number of arguments, and the position of the first on the stack.
  const size_t count, base;
  // The defined tensors among the arguments, in order. They point into the stack.
  c10::SmallVector<const at::Tensor*, 8> tensors;
  // The first device that is not the CPU, if any. For a factory, the GPU that it names, if that is in use.
  c10::Device device = c10::kCPU;
  // The most elements that a tensor argument has.
  int64_t elements = 0;
  bool any_subclass = false, any_lazy = false, all_ordinary = true, several_gpus = false, needs_grad = false;
  // For reports. Set if the op runs its own kernel: to the reason, or to "" if Python knows that.
  mutable const char* why_unfused = nullptr;
};

// Swaps each tensor in `value` for `replace(tensor)` where that is defined. Returns the old value if it
// changed.
template <class Replace>
std::optional<c10::IValue> replace_tensors(c10::IValue& value, Replace&& replace) {
  if (value.isTensor()) {
    at::Tensor other = value.toTensor().defined() ? replace(value.toTensor()) : at::Tensor();
    return other.defined() ? std::optional(std::exchange(value, std::move(other))) : std::nullopt;
  }
  if (!value.isList()) {
    return std::nullopt;
  }
  // The caller may own the list, so a copy is changed.
  std::optional<c10::impl::GenericList> changed;
  const c10::ArrayRef<c10::IValue> items = value.toListRef();
  for (size_t i = 0; i < items.size() && !items[i].isInt(); ++i) {
    if (items[i].isTensor() && items[i].toTensor().defined()) {
      if (at::Tensor other = replace(items[i].toTensor()); other.defined()) {
        changed = changed ? changed : value.toList().copy();
        changed->set(i, std::move(other));
      }
    }
  }
  return changed ? std::optional(std::exchange(value, std::move(*changed))) : std::nullopt;
}

template <class Replace>
void replace_results(const Call& call, Replace&& replace) {
  for (size_t i = call.base; i < call.stack.size(); ++i) {
    replace_tensors(call.stack[i], replace);
  }
}

} // namespace eagerlayout
