#include "eval/library_call.h"

#include <ATen/EmptyTensor.h>

#include "base/limits.h"
#include "base/tensors.h"
#include "device/generator.h"
#include "device/streams.h"
#include "ir/loans.h"
#include "ir/write_barrier.h"

namespace eagerlayout {
namespace {

// Null for a signature that the program's thread must call. Queued commands point at the entries.
using PreparedCalls = KeyMap<std::unique_ptr<PreparedCall>>;

// The flags that decide whether a call raises or warns, or what it returns. Setting one of these, or another
// that a library reads, drains the queue: see eagerlayout/runtime/hooks/settings.py.
int64_t global_flags() {
  const at::Context& context = at::globalContext();
  int64_t flags = static_cast<int64_t>(c10::get_default_dtype_as_scalartype());
  for (const int64_t field : std::initializer_list<int64_t>{
           context.deterministicAlgorithms(),
           context.deterministicAlgorithmsWarnOnly(),
           context.userEnabledCuDNN(),
           c10::WarningUtils::get_warnAlways(),
           context.allowFP16AccumulationCuBLAS(),
           static_cast<int64_t>(context.allowFP16ReductionCuBLAS()),
           static_cast<int64_t>(context.allowBF16ReductionCuBLAS())}) {
    flags = flags << 2 | field;
  }
  return flags;
}

void add_signature(Key& key, c10::ArrayRef<Operand> operands, c10::Device device) {
  key.append({global_flags(), device.index()});
  for (const Operand& operand : operands) {
    const int64_t misalignment = operand ? operand.misalignment(kVectorBytes) : 0;
    key.push_back(static_cast<int64_t>(operand.dtype) << 32 | misalignment << 16 | operand.sizes.size());
    key.append(operand.sizes);
    key.append(operand.strides);
  }
}

bool can_lend(const Operand& operand) {
  return !operand.borrowed || can_protect(*operand.borrowed, *operand.storage.unsafeGetStorageImpl());
}

std::unique_ptr<PreparedCall>
prepare_call(c10::ArrayRef<Operand> operands, MakeRoutine make_routine, c10::Device device, Seeded seeded) {
  std::vector<at::Tensor> all, present;
  for (const Operand& operand : operands) {
    all.emplace_back();
    if (operand) {
      const size_t bytes =
          at::detail::computeStorageNbytes(operand.sizes, operand.strides, c10::elementSize(operand.dtype));
      c10::Storage empty(c10::Storage::use_byte_size_t(), bytes, {nullptr, device}, nullptr, false);
      all.back() = make_tensor(std::move(empty), operand.dtype, {operand.sizes, operand.strides}, 0);
      present.push_back(all.back());
    }
  }
  return std::make_unique<PreparedCall>(
      std::move(present),
      make_routine(all),
      device,
      seeded == Seeded::Yes ? private_generator(device) : at::Generator());
}

// The command that runs `call`, but for its results.
Command& prepare_command(PreparedCall& call, c10::ArrayRef<Operand> operands, Queue& queue) {
  Command& command = queue.prepare();
  command.call = &call;
  for (const Operand& operand : operands) {
    if (operand) {
      command.arguments.push_back(operand.offset_bytes());
      c10::StorageImpl& storage = *operand.storage.unsafeGetStorageImpl();
      add_operand(
          command, queue, storage, operand.borrowed, command.arguments.size() - 1, operand.is_written);
    }
  }
  return command;
}

CallResults enqueue(PreparedCall& call, c10::ArrayRef<Operand> operands, Queue& queue) {
  CallResults results;
  for (const PreparedCall::Result& promised : *call.results) {
    CallResult& result = results.emplace_back();
    if (const auto& [bytes, dtype, sizes, strides, offset, constant] = promised; bytes > 0) {
      c10::Storage storage = make_buffer_storage(bytes, late_memory(bytes, queue.device));
      result.buffer = {std::move(storage), nullptr, dtype, sizes, strides, offset};
    } else {
      const bool is_tensor = constant.isTensor() && constant.toTensor().defined();
      result.constant = is_tensor ? c10::IValue(constant.toTensor().clone()) : constant;
    }
  }
  Command& command = prepare_command(call, operands, queue);
  if (call.generator.defined()) {
    const auto [seed, offset] = reserve_draws(queue.device, call.draws);
    command.arguments.append({seed, offset});
  }
  for (const CallResult& result : results) {
    if (result.buffer) {
      add_operand(
          command, queue, *result.buffer.storage.unsafeGetStorageImpl(), nullptr, Command::kResult, true);
    }
  }
  queue.publish();
  return results;
}

std::optional<CallResults> run_first(
    IntArrayRef key,
    c10::ArrayRef<Operand> operands,
    std::unique_ptr<PreparedCall> call,
    Queue& queue) {
  // With nothing queued, no earlier failure can leave this command in the ring, and the cache may be emptied.
  auto& calls = immortal<PreparedCalls>();
  Queue::wait_for_all_queues("a call's sizes are new");
  // A random call's first run is a trial, which shows how much of the stream to reserve.
  const bool is_trial = call->generator.defined();
  const NoBenchmarksInCapture untimed(queue.device);
  prepare_command(*call, operands, queue).arguments.append(is_trial ? 2 : 0, 0);
  queue.publish_and_wait();
  PreparedCall::FirstRun first = call->learn();
  for (const c10::Warning& warning : first.warnings) {
    c10::warn(warning);
  }
  if (first.error) {
    std::rethrow_exception(first.error);
  }
  const bool has_usable_results = call->results.has_value();
  // A queued call could not repeat a warning.
  const std::unique_ptr<PreparedCall>& known = calls.remember(
      key,
      has_usable_results && first.warnings.empty() && !first.reads_data ? std::move(call) : nullptr,
      limits.exact_shapes);
  if (is_trial || !has_usable_results) {
    first.values.clear();
    return known ? std::optional(enqueue(*known, operands, queue)) : std::nullopt;
  }
  CallResults results;
  for (c10::IValue& value : first.values) {
    const bool is_buffer = value.isTensor() && is_device_result(value.toTensor(), queue.device);
    results.push_back(is_buffer ? CallResult{private_operand(value.toTensor())} : CallResult{{}, value});
  }
  return results;
}

} // namespace

std::optional<CallResults> queue_call(
    Key& key,
    c10::ArrayRef<Operand> operands,
    MakeRoutine make_routine,
    c10::Device device,
    const Policy& policy,
    Seeded seeded) {
  Queue& queue = Queue::of(device);
  // Some derivatives turn TF32 off for their own thread.
  if (!queue.accepts_commands(policy) || !std::ranges::all_of(operands, can_lend) ||
      at::NoTF32Guard::should_disable_tf32()) {
    return std::nullopt;
  }
  Lane& lane = Lane::current(device);
  // A graph draws from the program's generator at each replay.
  if (seeded == Seeded::Yes && lane.capture) {
    return std::nullopt;
  }
  const QueueScope on_queue(lane);
  add_signature(key, operands, device);
  const std::unique_ptr<PreparedCall>* known = immortal<PreparedCalls>().find(key);
  return !known ? run_first(key, operands, prepare_call(operands, make_routine, device, seeded), queue)
      : *known  ? std::optional(enqueue(**known, operands, queue))
                : std::nullopt;
}

c10::SmallVector<at::Tensor, 4> to_tensors(c10::ArrayRef<Operand> operands) {
  c10::SmallVector<at::Tensor, 4> tensors;
  std::ranges::transform(operands, std::back_inserter(tensors), to_tensor);
  return tensors;
}

CallResults to_results(PreparedCall::Values values) {
  CallResults results;
  for (const c10::IValue& value : values) {
    results.push_back({private_operand(value.toTensor())});
  }
  return results;
}

} // namespace eagerlayout
