#include "dispatch/skip.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/core/PythonFallbackKernel.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include "dispatch/bypass.h"
#include "ops/call.h"

namespace eagerlayout {
namespace {

namespace autograd = torch::autograd;

// Marks a skipped op's autograd node. A hook is the only data that we can attach to a node without the GIL.
struct SkipMark final : autograd::FunctionPreHook {
  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    return gradients;
  }
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override {}
};

bool has_skip_mark(autograd::Node& node) {
  return std::ranges::any_of(
      node.pre_hooks(), [](const auto& hook) { return dynamic_cast<const SkipMark*>(hook.get()); });
}

// Marks the autograd nodes from `node` down that this thread made with a sequence number of at least `first`.
void mark_skipped(autograd::Node* node, uint64_t first) {
  std::vector<autograd::Node*> unvisited{node};
  while (!unvisited.empty()) {
    node = unvisited.back();
    unvisited.pop_back();
    if (node && node->thread_id() == at::RecordFunction::currentThreadId() && node->sequence_nr() >= first &&
        node->sequence_nr() < at::sequence_number::peek() && !has_skip_mark(*node)) {
      node->add_pre_hook(std::make_unique<SkipMark>());
      for (const autograd::Edge& edge : node->next_edges()) {
        unvisited.push_back(edge.function.get());
      }
    }
  }
}

void skippable_entry(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::PythonTLSSnapshot);
  if (is_skipped(op)) {
    return run_skipped(op, keys, stack);
  }
  const at::impl::MaybeSetTLSOnEntryGuard snapshot;
  op.redispatchBoxed(keys, stack);
}

} // namespace

bool is_skipped(const c10::OperatorHandle& op) {
  const Policy* policy = only_our_mode();
  return policy && !policy->skipped.empty() && policy->skipped.contains(op.operator_name());
}

void run_skipped(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const uint64_t first = at::sequence_number::peek();
  run_without_mode(op, keys, *stack, "the op is skipped");
  for (const c10::IValue& result : torch::jit::last(*stack, op.schema().returns().size())) {
    for_each_tensor(result, [&](const at::Tensor& tensor) {
      // `grad_fn()` may rebuild a view's node, or raise.
      if (const autograd::AutogradMeta* meta = autograd::impl::get_autograd_meta(tensor)) {
        mark_skipped(meta->grad_fn_.get(), first);
      }
    });
  }
}

bool in_skipped_backward() {
  const auto node = autograd::get_current_node();
  // A checkpoint repeats a forward pass within whichever node first asks for a saved tensor.
  return node && has_skip_mark(*node) &&
      !(c10::GradMode::is_enabled() && !at::SavedTensorDefaultHooks::get_tls_state().stack.empty());
}

void skip_op(py::handle mode, const std::string& name, const std::string& overload) {
  constexpr c10::DispatchKey entry = c10::DispatchKey::PythonTLSSnapshot;
  const c10::OperatorName full_name(name, overload);
  policy_of(mode.ptr())->skipped.insert(full_name);
  process.any_skips = true;
  const std::optional<c10::OperatorHandle> op = c10::Dispatcher::singleton().findOp(full_name);
  // An op that already has a kernel at this key, such as one from fast_paths.cpp, is checked there.
  if (!op || !op->hasKernelForDispatchKey(entry)) {
    immortal<std::list<torch::Library>>()
        .emplace_back(torch::Library::IMPL, std::string(*full_name.getNamespace()), entry, __FILE__, __LINE__)
        .impl(
            c10::toString(full_name).c_str(), torch::CppFunction::makeFromBoxedFunction<&skippable_entry>());
  }
}

} // namespace eagerlayout
