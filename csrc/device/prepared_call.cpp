#include "device/prepared_call.h"

#include <ATen/record_function.h>

#include "base/tensors.h"
#include "device/buffer_cache.h"

namespace eagerlayout {
namespace {

struct WarningList final : c10::WarningHandler {
  void process(const c10::Warning& warning) override {
    warnings.push_back(warning);
  }
  std::vector<c10::Warning> warnings;
};

// Observes the ops that this thread calls, for one that brings a tensor's data to the host, as `item()` does.
class DataReads {
 public:
  explicit DataReads(c10::Device device)
      : handle_(at::addThreadLocalCallback(at::RecordFunctionCallback(&observe).needsInputs(true))) {
    device_ = device;
    any = false;
  }
  ~DataReads() {
    at::removeCallback(handle_);
  }

  static inline thread_local bool any = false;

 private:
  static std::unique_ptr<at::ObserverContext> observe(const at::RecordFunction& call) {
    const std::optional<c10::OperatorName> name = call.operator_name();
    const auto op = name ? c10::Dispatcher::singleton().findOp(*name) : std::nullopt;
    // `index` has a dynamic shape only through the `nonzero` that it calls for a mask.
    if (op && name->name != "aten::index" &&
        (op->hasTag(at::Tag::data_dependent_output) || op->hasTag(at::Tag::dynamic_output_shape))) {
      any |= std::ranges::any_of(call.inputs(), [](const c10::IValue& input) {
        return input.isTensor() && is_device_result(input.toTensor(), device_) &&
            !input.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
      });
    }
    return nullptr;
  }

  static inline thread_local c10::Device device_ = c10::kCPU;
  const at::CallbackHandle handle_;
};

bool owns_its_memory(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  return tensor.use_count() == 1 && storage.use_count() == 1 && storage.resizable() &&
      storage.allocator() == allocator_of(storage.device_type());
}

// The tensor's memory, laid out as the program was promised. A library may choose another layout from one
// call to the next, say when memory is short.
c10::DataPtr memory_as(const PreparedCall::Result& promised, const at::Tensor& tensor) {
  TORCH_INTERNAL_ASSERT(tensor.sizes().equals(promised.sizes) && tensor.scalar_type() == promised.dtype);
  c10::Storage storage = tensor.storage();
  if (!tensor.strides().equals(promised.strides) || tensor.storage_offset() != promised.offset ||
      storage.nbytes() != promised.bytes || !storage.resizable()) {
    storage =
        make_buffer_storage(promised.bytes, allocator_of(storage.device_type())->allocate(promised.bytes));
    make_tensor(storage, promised.dtype, {promised.sizes, promised.strides}, promised.offset).copy_(tensor);
  }
  return take_memory(*storage.unsafeGetStorageImpl());
}

} // namespace

void PreparedCall::run(IntArrayRef arguments, c10::ArrayRef<Block*> blocks) {
  for (size_t i = 0; i < operands_.size(); ++i) {
    operands_[i].storage().set_data_ptr_noswap({reinterpret_cast<void*>(arguments[i]), device_});
  }
  if (generator.defined()) {
    generator.set_current_seed(arguments.end()[-2]);
    generator.set_offset(arguments.back());
  }
  if (first_run_) {
    return run_first();
  }
  const Values values = routine_();
  for (size_t i = 0, next = 0; i < values.size(); ++i) {
    if (const Result& promised = (*results)[i]; promised.bytes > 0) {
      blocks[next++]->memory = memory_as(promised, values[i].toTensor());
    }
  }
}

void PreparedCall::run_first() {
  WarningList handler;
  const c10::WarningUtils::WarningHandlerGuard guard(&handler);
  const DataReads reads(device_);
  try {
    first_run_->values = routine_();
    draws = generator.defined() ? generator.get_offset() : 0;
  } catch (const std::exception&) {
    first_run_->error = std::current_exception();
  }
  first_run_->reads_data = reads.any;
  first_run_->warnings = std::move(handler.warnings);
}

std::optional<PreparedCall::Result> PreparedCall::describe(const c10::IValue& value) const {
  if (!value.isTensor() || !value.toTensor().defined()) {
    return value.isList() ? std::nullopt : std::optional(Result{.constant = value});
  }
  const at::Tensor& tensor = value.toTensor();
  if (!is_ordinary(tensor) || !owns_its_memory(tensor)) {
    return std::nullopt;
  }
  // Attention returns empty vectors and, without dropout, an uninitialised seed on the CPU.
  if (!is_device_result(tensor, device_)) {
    return tensor.dim() <= 1 ? std::optional(Result{.constant = tensor.clone()}) : std::nullopt;
  }
  return Result{
      tensor.storage().nbytes(),
      tensor.scalar_type(),
      Dims(tensor.sizes()),
      Dims(tensor.strides()),
      tensor.storage_offset()};
}

PreparedCall::FirstRun PreparedCall::learn() {
  FirstRun first = std::move(*std::exchange(first_run_, nullptr));
  results.emplace();
  for (const c10::IValue& value : first.values) {
    std::optional<Result> result = describe(value);
    if (!result) {
      results.reset();
      break;
    }
    results->push_back(std::move(*result));
  }
  return first;
}

} // namespace eagerlayout
