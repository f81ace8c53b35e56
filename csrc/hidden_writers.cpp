#include "torch_headers.h"

#include "call.h"
#include "hidden_writers.h"
#include "tripwire.h"
#include "watch.h"

namespace eagerlayout {
namespace {

// Every call passes this key, whatever the tensors and the modes, just before the backend's kernel.
constexpr c10::DispatchKey kGuardKey = c10::DispatchKey::BackendSelect;

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

bool is_written_list(const c10::Argument& argument) {
  return is_written(argument) && argument.type()->kind() == c10::TypeKind::ListType;
}

void release_written(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const std::vector<c10::Argument>& arguments = op.schema().arguments();
  for (size_t index = 0; index < arguments.size(); ++index) {
    if (is_written(arguments[index])) {
      for_each_tensor(torch::jit::peek(*stack, index, arguments.size()), [](const at::Tensor& tensor) {
        release(tensor.unsafeGetTensorImpl()->unsafe_storage());
      });
    }
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kGuardKey), stack);
}

} // namespace

void guard_hidden_writers() {
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", kGuardKey, __FILE__, __LINE__);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (op && name.getNamespace() == "aten" && !op->hasKernelForDispatchKey(kGuardKey) &&
        (std::ranges::any_of(op->schema().arguments(), is_written_list) ||
         (kResizeDisarms && name.name == "aten::resize_"))) {
      library->impl(
          c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&release_written>());
    }
  }
}

} // namespace eagerlayout
