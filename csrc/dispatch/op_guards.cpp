#include "dispatch/op_guards.h"

#include "base/state.h"
#include "base/torch_versions.h"
#include "ir/write_barrier.h"
#include "ops/call.h"
#include "ops/fallback.h"

namespace eagerlayout {
namespace {

// Every call passes this key, whatever the tensors and the modes, just before the backend's kernel.
constexpr c10::DispatchKey kGuardKey = c10::DispatchKey::BackendSelect;

bool is_written_list(const c10::Argument& argument) {
  return is_written(argument) && argument.type()->kind() == c10::TypeKind::ListType;
}

void pass_on(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kGuardKey), stack);
}

void release_written(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const std::vector<c10::Argument>& arguments = op.schema().arguments();
  for (size_t index = 0; index < arguments.size(); ++index) {
    if (is_written(arguments[index])) {
      for_each_tensor(torch::jit::peek(*stack, index, arguments.size()), [](const at::Tensor& tensor) {
        release(tensor.unsafeGetTensorImpl()->unsafe_storage(), "written in place");
      });
    }
  }
  pass_on(op, keys, stack);
}

void release_source(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  release(
      stack->back().toTensor().unsafeGetTensorImpl()->unsafe_storage(),
      "the op needs its arguments in memory");
  pass_on(op, keys, stack);
}

void escape_all(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const Call call(op, keys, *stack);
  // With several ranks in one process, a GPU may be waiting for another thread's collective. That needs the
  // Lock, which must then not be held in a wait for a launch thread.
  static std::atomic<int> first_gpu = -1;
  if (int first = -1;
      call.device.is_cuda() && !first_gpu.compare_exchange_strong(first, call.device.index())) {
    process.has_several_ranks = process.has_several_ranks || first != call.device.index();
  }
  escape_arguments(call, "a collective");
  pass_on(op, keys, stack);
}

bool writes_unseen(const c10::FunctionSchema& schema) {
  return std::ranges::any_of(schema.arguments(), is_written_list) ||
      (kResizeDisarms && schema.name() == "aten::resize_");
}

template <auto guard, class Predicate>
void guard_ops(const char* space, Predicate wanted) {
  static auto* const library = new torch::Library(torch::Library::IMPL, space, kGuardKey, __FILE__, __LINE__);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.getNamespace() == space ? dispatcher.findSchema(name) : std::nullopt;
    if (op && !op->hasKernelForDispatchKey(kGuardKey) && wanted(op->schema())) {
      library->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<guard>());
    }
  }
}

} // namespace

void register_op_guards() {
  guard_ops<&release_written>("aten", writes_unseen);
  guard_ops<&release_source>(
      "aten", [](const c10::FunctionSchema& schema) { return schema.name() == "aten::_lazy_clone"; });
  guard_ops<&escape_all>("c10d", [](const c10::FunctionSchema&) { return true; });
}

} // namespace eagerlayout
