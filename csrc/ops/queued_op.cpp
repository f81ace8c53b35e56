#include "ops/queued_op.h"

#include <ATen/autocast_mode.h>

#include "base/calls.h"
#include "base/state.h"
#include "base/tensors.h"
#include "device/generator.h"
#include "ops/dropout.h"

namespace eagerlayout {
namespace {

enum ArgumentTag : int64_t {
  kAbsent,
  kOperand,
  kHostScalar,
  kFlag,
  kInteger,
  kReal,
  kText,
  kItems,
  kOwnDevice
};

// Appends all that the argument holds, but for a device tensor's data and geometry. Any number may decide
// whether the op raises, or the size of a result. Returns false for a kind of argument that cannot be queued.
bool add_argument(const Call& call, const c10::IValue& value, Key& key) {
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    key.push_back(kOperand);
    if (call.is_host_scalar(tensor)) {
      const bool is_wrapped = tensor.unsafeGetTensorImpl()->is_wrapped_number();
      key.back() = kHostScalar | static_cast<int64_t>(tensor.scalar_type()) << 8 | is_wrapped << 16;
      key.append(2, 0);
      std::memcpy(key.end() - 2, tensor.const_data_ptr(), tensor.itemsize());
    }
  } else if (value.isNone() || value.isTensor()) {
    key.push_back(kAbsent);
  } else if (value.isBool()) {
    key.push_back(kFlag | value.toBool() << 8);
  } else if (value.isInt()) {
    key.append({kInteger, value.toInt()});
  } else if (value.isDouble()) {
    key.append({kReal, std::bit_cast<int64_t>(value.toDouble())});
  } else if (value.isString()) {
    key.push_back(kText | value.toStringView().size() << 8);
    key.append(value.toStringView().begin(), value.toStringView().end());
  } else if (value.isList()) {
    key.push_back(kItems | value.toListRef().size() << 8);
    return std::ranges::all_of(value.toListRef(), [&](auto& item) { return add_argument(call, item, key); });
  } else {
    key.push_back(kOwnDevice);
    return value.isDevice() && call.is_own_device(value.toDevice());
  }
  return true;
}

at::Tensor copy_of_host_scalar(const at::Tensor& scalar) {
  at::Tensor copy = scalar.clone();
  copy.unsafeGetTensorImpl()->set_wrapped_number(scalar.unsafeGetTensorImpl()->is_wrapped_number());
  return copy;
}

// The op's arguments, sharing nothing with the program's.
torch::jit::Stack arguments_for(const Call& call, Tensors tensors) {
  torch::jit::Stack arguments;
  const at::Tensor* next = tensors.begin();
  for (size_t index = 0; index < call.count; ++index) {
    const c10::IValue& argument = call.argument(index);
    arguments.push_back(argument.isList() ? c10::IValue(argument.toList().copy()) : argument);
    replace_tensors(arguments.back(), [&](const at::Tensor& original) {
      const at::Tensor& tensor = *next++;
      return tensor.defined() ? tensor : copy_of_host_scalar(original);
    });
  }
  return arguments;
}

} // namespace

bool may_queue_op(const Call& call, const Rule& rule) {
  const bool writes_later_argument = rule.written >> 1 != 0;
  if (rule.queues == Rule::Queues::Never || writes_later_argument || !rule.policy->has_launch_thread ||
      !rule.policy->defers(call.device) || !(call.device.is_cuda() || process.queues_on_cpu) ||
      call.tensors.empty()) {
    return false;
  }
  // The CPU's kernels raise errors for some integers' values.
  const bool takes_integers = call.device.is_cuda();
  const auto is_fit = [&](const at::Tensor* tensor) {
    const bool is_written = rule.written && tensor == call.tensors[0];
    if (call.is_host_scalar(*tensor)) {
      return !is_written && rule.waits != Rule::Waits::InBlockingTransfer;
    }
    // The op could not check its aliases on the launch thread for overlap.
    if (rule.written && !is_written && share_storage(*tensor, *call.tensors[0])) {
      return false;
    }
    const bool is_mask = tensor->scalar_type() == at::kBool || tensor->scalar_type() == at::kByte;
    return tensor->device() == call.device && tensor->numel() > 0 && fits_its_storage(*tensor) &&
        !(is_mask && rule.waits == Rule::Waits::WithAMask) && (takes_integers || tensor->is_floating_point());
  };
  if (rule.queues != Rule::Queues::AsItIs && !call.device.is_cuda()) {
    return false;
  }
  // Attention's dropout takes no generator.
  for (size_t index = 0; rule.dropout != 0 && index < call.count; ++index) {
    if (has_bit(rule.dropout, index) && call.argument(index).toDouble() != 0) {
      return false;
    }
  }
  return std::ranges::all_of(call.tensors, is_fit);
}

std::optional<CallResults> queue_op(const Call& call, const Rule& rule, c10::ArrayRef<Operand> operands) {
  const Policy& policy = *rule.policy;
  if (rule.queues == Rule::Queues::AsDropout) {
    const double probability = call.argument(1).toDouble();
    const bool draws =
        probability > 0 && probability < 1 && call.argument(2).toOptional<bool>().value_or(true);
    return draws ? queue_dropout(operands[0], probability, policy) : std::nullopt;
  }
  // Autocast stays on inside an op that it has no rule for, and may then apply to the ops which that one
  // calls.
  const c10::DeviceType type = call.device.type();
  const bool autocasts = at::autocast::is_autocast_enabled(type);
  const ScalarType autocast_dtype = at::autocast::get_autocast_dtype(type);
  Key key{
      reinterpret_cast<int64_t>(&call.op.schema()), autocasts ? static_cast<int64_t>(autocast_dtype) : -1};
  for (size_t index = 0; index < call.count; ++index) {
    if (!add_argument(call, call.argument(index), key)) {
      return std::nullopt;
    }
  }
  const bool is_in_place = operands[0].is_written;
  const Seeded seeded = rule.queues == Rule::Queues::WithAGenerator ? Seeded::Yes : Seeded::No;
  const auto make_routine = [&](Tensors tensors) -> PreparedCall::Routine {
    torch::jit::Stack arguments = arguments_for(call, tensors);
    if (seeded == Seeded::Yes) {
      arguments.back() = private_generator(call.device);
    }
    return [=, op = call.op, keys = call.keys_below()] {
      const CleanDispatch restore_keys;
      at::autocast::set_autocast_enabled(type, autocasts);
      at::autocast::set_autocast_dtype(type, autocast_dtype);
      torch::jit::Stack stack = arguments;
      op.redispatchBoxed(keys, &stack);
      return is_in_place ? torch::jit::Stack() : std::move(stack);
    };
  };
  return queue_call(key, operands, make_routine, call.device, policy, seeded);
}

} // namespace eagerlayout
