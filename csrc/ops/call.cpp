#include "ops/call.h"

#include "base/tensors.h"
#include "device/streams.h"
#include "tensor/lazy_tensor.h"

namespace eagerlayout {

Call::Call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack& stack)
    : op(op), keys(keys), stack(stack), count(op.schema().arguments().size()), base(stack.size() - count) {
  bool unseen_by_autograd = false;
  for (size_t index = 0; index < count; ++index) {
    for_each_tensor(argument(index), [&](const at::Tensor& tensor) {
      tensors.push_back(&tensor);
      any_lazy |= has_lazy_storage(tensor);
      if (!is_ordinary(tensor)) {
        all_ordinary = false;
        any_subclass |= tensor.key_set().has(c10::DispatchKey::Python);
        return;
      }
      elements = std::max(elements, tensor.numel());
      if (tensor.requires_grad()) {
        needs_grad = true;
        unseen_by_autograd |= tensor.is_inference();
      }
      if (tensor.is_cuda()) {
        several_gpus |= device.is_cuda() && device != tensor.device();
        device = device.is_cuda() ? device : tensor.device();
      }
    });
  }
  for (size_t index = 0; tensors.empty() && index < count; ++index) {
    if (argument(index).isDevice()) {
      device = gpu_in_use(argument(index).toDevice()).value_or(device);
    }
  }
  needs_grad = needs_grad && c10::GradMode::is_enabled();
  // Autograd skips an op on inference tensors, but records or rejects the ops inside its kernel.
  all_ordinary &= !(needs_grad && unseen_by_autograd);
}

bool Call::is_own_device(c10::Device named) const {
  return named == device || gpu_in_use(named) == device;
}

Pass Call::pass() const {
  Pass newest = 0;
  for (const at::Tensor* tensor : tensors) {
    if (const LazyStorage* lazy = any_lazy ? lazy_storage_of(*tensor) : nullptr) {
      newest = std::max(newest, lazy->node->pass);
    }
  }
  return newest;
}

void Call::redispatch() const {
  op.redispatchBoxed(keys_below(), &stack);
}

void Call::finish(at::Tensor result) const {
  finish(std::span(&result, 1));
}

void Call::finish(std::span<at::Tensor> results) const {
  torch::jit::drop(stack, count);
  for (at::Tensor& result : results) {
    stack.emplace_back(std::move(result));
  }
}

} // namespace eagerlayout
