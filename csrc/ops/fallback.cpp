#include "ops/fallback.h"

#include "base/tensors.h"
#include "base/torch_versions.h"
#include "device/queue.h"
#include "device/write_hook.h"
#include "eval/cached_weights.h"
#include "ir/loans.h"
#include "ir/pending_writes.h"
#include "ir/weight_cache.h"
#include "ir/write_barrier.h"
#include "ops/channels_last.h"
#include "ops/op_scope.h"
#include "ops/queued_op.h"
#include "tensor/lazy_tensor.h"
#include "tensor/operands.h"
#include "tensor/reducer.h"

namespace eagerlayout {
namespace {

using Constraint = Rule::Constraint;

// An op with more tensors than this takes lists of them.
constexpr size_t kFewTensors = 8;

// Not set for a plain tensor that the op can take as it is.
Operand operand_for(const at::Tensor& tensor, const Rule& rule, bool channels_last) {
  if (channels_last && is_image(tensor)) {
    return read_as(tensor, channels_last_strides(tensor.sizes()), *rule.policy);
  }
  if (!lazy_storage_of(tensor)) {
    return {};
  }
  if (rule.constraint == Constraint::Dense && is_representable(tensor)) {
    return read_dense(tensor, *rule.policy);
  }
  if (rule.constraint == Constraint::Contiguous && is_representable(tensor) && !tensor.is_contiguous()) {
    return read_as(tensor, row_major_strides(tensor.sizes()), *rule.policy);
  }
  return read_visible(tensor);
}

// What an op reads in place of its arguments.
struct Inputs {
  // One for each of the call's tensors.
  c10::SmallVector<Operand, 8> operands;
  bool channels_last = false;
  Pass pass = 0;
};

void read_inputs(const Call& call, const Rule& rule, Inputs& inputs) {
  inputs.channels_last = may_run_channels_last(call, rule);
  inputs.pass = call.pass();
  for (size_t index = 0; index < call.count; ++index) {
    for_each_tensor(call.argument(index), [&](const at::Tensor& tensor) {
      if (has_bit(rule.written, index)) {
        inputs.operands.emplace_back();
        return;
      }
      if (LazyStorage* lazy =
              has_bit(rule.weights, index) && !call.needs_grad ? lazy_storage_of(tensor) : nullptr) {
        use_weight_cache(lazy->node, lazy->strides, Admit::SeenBefore, inputs.pass, *rule.policy);
      }
      inputs.operands.push_back(operand_for(tensor, rule, inputs.channels_last));
      // Reading the argument may have run a deferred convolution, which may have begun a forward pass.
      if (const LazyStorage* lazy = lazy_storage_of(tensor)) {
        inputs.pass = std::max(inputs.pass, lazy->node->pass);
      }
    });
  }
}

// Before torch 2.13, a CPU kernel must not fire a write hook from its worker threads.
bool needs_unguarded_alias(const at::Tensor* tensor) {
  return !kTripsInParallel && tensor->is_cpu() &&
      may_be_armed(*tensor->unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
}

c10::IValue wrap_queued(CallResult result, const Inputs& inputs, const Policy& policy) {
  Operand& buffer = result.buffer;
  if (!buffer) {
    return std::move(result.constant);
  }
  const bool hides = inputs.channels_last && (buffer.sizes.size() == 4 || buffer.sizes.size() == 5);
  if (hides ||
      (buffer.sizes.size() <= kMaxRank && buffer.offset == 0 && is_dense(buffer.sizes, buffer.strides) &&
       buffer.bytes() == static_cast<int64_t>(buffer.storage.nbytes()))) {
    const Dims visible = hides ? row_major_strides(buffer.sizes) : buffer.strides;
    return adopt(std::move(buffer), visible, inputs.pass, policy);
  }
  // A lazy storage cannot stand for memory with gaps.
  at::Tensor plain = to_tensor(buffer);
  buffer.storage.set_data_ptr_noswap(take_memory(*buffer.storage.unsafeGetStorageImpl()));
  return plain;
}

// False, with nothing done, if the calling thread must run the op.
bool run_queued(const Call& call, const Rule& rule, const Inputs& inputs, OpScope& scope) {
  if (!Queue::of(call.device).accepts_commands(*rule.policy)) {
    return false;
  }
  c10::SmallVector<Operand, 8> operands;
  if (rule.written && !operands.emplace_back(write_visible(*call.tensors[0], *rule.policy))) {
    return false;
  }
  for (size_t i = operands.size(); i < call.tensors.size(); ++i) {
    const at::Tensor& tensor = *call.tensors[i];
    operands.push_back(
        call.is_host_scalar(tensor) ? Operand()
            : inputs.operands[i]    ? inputs.operands[i]
                                    : plain_operand(tensor));
  }
  std::optional<CallResults> results = queue_op(call, rule, operands);
  if (!results) {
    return false;
  }
  c10::SmallVector<c10::IValue, 4> wrapped;
  if (rule.written) {
    wrapped.emplace_back(*call.tensors[0]);
  }
  for (CallResult& result : *results) {
    wrapped.push_back(wrap_queued(std::move(result), inputs, *rule.policy));
  }
  scope.commit();
  torch::jit::drop(call.stack, call.count);
  std::ranges::move(wrapped, std::back_inserter(call.stack));
  return true;
}

void note_own_kernel(const Call& call) {
  call.why_unfused = call.why_unfused ? call.why_unfused : "";
}

enum class Which { Lazy, All };

void escape_written(const Call& call, const Rule& rule, Which which) {
  for (size_t index = 0; rule.written != 0 && index < call.count; ++index) {
    if (has_bit(rule.written, index)) {
      for_each_tensor(call.argument(index), [&](const at::Tensor& tensor) {
        if (which == Which::All || has_lazy_storage(tensor)) {
          escape(tensor, "written in place");
        }
      });
    }
  }
}

// Code that is not torch's own may also use addresses that it has kept. The profiler's ranges run none, but
// one ends with each optimizer's step, and the GPU should then start on that.
void drain_for_foreign_op(const Call& call) {
  const std::string& name = call.op.schema().name();
  if (!(process.has_launch_threads || pending_writes.any()) || name.starts_with("aten::")) {
    return;
  }
  if (!name.starts_with("profiler::_record_function")) {
    drain_queues("a custom op or a collective ran");
  } else if (
      name.ends_with("exit") && (pending_writes.are_urgent_on_cpu || pending_writes.are_urgent_on_gpu)) {
    perform_pending_writes();
  }
}

bool may_alias(const at::Tensor& result, c10::ArrayRef<const c10::StorageImpl*> storages) {
  const c10::StorageImpl* storage = result.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  return result.layout() != at::kStrided || result.is_nested() || contains(storages, storage);
}

void wrap_results(const Call& call, const Policy& policy, bool channels_last, Pass pass) {
  const auto adopts = [&](const at::Tensor& result) {
    return !call.tensors.empty() && is_ordinary(result) && policy.defers(call.device, result.numel());
  };
  bool wraps = channels_last || call.needs_grad;
  for (size_t i = call.base; !wraps && i < call.stack.size(); ++i) {
    for_each_tensor(call.stack[i], [&](const at::Tensor& result) { wraps |= adopts(result); });
  }
  if (!wraps) {
    return;
  }
  Lock lock;
  replace_results(call, [&](const at::Tensor& result) -> at::Tensor {
    const bool hides = channels_last && is_image(result) && result.layout() == at::kStrided;
    const bool adoptable = is_adoptable(result) && result.device() == call.device;
    if (hides) {
      counters.restores += !adoptable && !result.is_contiguous();
      const Dims visible = row_major_strides(result.sizes());
      return adoptable ? adopt(private_operand(result), visible, pass, policy)
                       : Queue::of(call.device).issue(LibraryCall{[&] {
                           return result.clone(at::MemoryFormat::Contiguous);
                         }});
    }
    if (adoptable && adopts(result)) {
      return adopt(private_operand(result), result.strides(), pass, policy);
    }
    return adoptable && call.needs_grad ? cheap_to_save(result) : at::Tensor();
  });
}

} // namespace

void escape_arguments(const Call& call, const char* reason) {
  call.why_unfused = call.why_unfused ? call.why_unfused : reason;
  for (const at::Tensor* tensor : call.tensors) {
    escape(*tensor, reason);
  }
  drain_for_foreign_op(call);
}

void run_on_metadata(const Call& call) {
  note_own_kernel(call);
  for (size_t index = 0; call.any_lazy && index < call.count; ++index) {
    replace_tensors(call.argument(index), [](const at::Tensor& tensor) {
      return has_lazy_storage(tensor) ? metadata_only(tensor) : at::Tensor();
    });
  }
  call.redispatch();
}

void run_on_aliases(const Call& call, const Rule& rule) {
  note_own_kernel(call);
  issue_bucket_writes(call.tensors);
  if (call.any_lazy && call.tensors.size() > kFewTensors && rule.constraint == Constraint::Eager) {
    const OpScope scope(call, rule);
    store_together(call.tensors);
  }
  const bool may_queue = may_queue_op(call, rule);
  // A plain tensor's readers need no snapshot if they are this op's arguments, and so are computed first.
  if (!may_queue) {
    escape_written(call, rule, call.any_lazy ? Which::Lazy : Which::All);
  }

  c10::SmallVector<std::pair<size_t, c10::IValue>, 4> originals;
  c10::SmallVector<const c10::StorageImpl*, 8> lent;
  Inputs inputs;
  if (may_queue || call.any_lazy || rule.constraint == Constraint::ChannelsLast ||
      std::ranges::any_of(call.tensors, needs_unguarded_alias)) {
    OpScope scope(call, rule);
    read_inputs(call, rule, inputs);
    scope.run_now();
    if (may_queue && run_queued(call, rule, inputs, scope)) {
      return;
    }
    escape_written(call, rule, Which::All);
    Operand* next = inputs.operands.begin();
    for (size_t index = 0; index < call.count; ++index) {
      const auto lend = [&](const at::Tensor& tensor) {
        at::Tensor alias = to_tensor(std::exchange(*next++, {}));
        if (!alias.defined() && !has_bit(rule.written, index) && needs_unguarded_alias(&tensor)) {
          alias = to_tensor(plain_operand(tensor));
        }
        if (alias.defined()) {
          lent.push_back(alias.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
        }
        return alias;
      };
      if (auto original = replace_tensors(call.argument(index), lend)) {
        originals.emplace_back(index, std::move(*original));
      }
    }
    // The op is about to allocate on this thread.
    end_finished_loans();
    scope.commit();
  }

  drain_for_foreign_op(call);
  const bool functional = !call.op.schema().is_mutable();
  // The kernel pops its arguments, so keep them in case it has to run again.
  c10::SmallVector<c10::IValue, 8> arguments;
  if (functional && !lent.empty()) {
    arguments.append(call.stack.begin() + call.base, call.stack.end());
  }
  Queue::of(call.device).issue(LibraryCall{[&] { call.redispatch(); }});
  if (!functional) {
    return;
  }
  bool aliased = false;
  for (size_t i = call.base; !lent.empty() && i < call.stack.size(); ++i) {
    for_each_tensor(call.stack[i], [&](const at::Tensor& result) { aliased |= may_alias(result, lent); });
  }
  if (!aliased) {
    arguments.clear();
    return wrap_results(call, *rule.policy, inputs.channels_last, inputs.pass);
  }
  // The result is a view that the schema did not declare. It must alias the program's tensor and not our
  // read-only alias, so run the op again on the originals. An op with lowerings keeps its kind: they know
  // when it returns a view, and still serve its other calls.
  if (!rule.has_lowerings) {
    rule.kind = Rule::Kind::Opaque;
  }
  call.stack.resize(call.base);
  for (auto& [index, original] : originals) {
    arguments[index] = std::move(original);
  }
  call.stack.insert(call.stack.end(), arguments.begin(), arguments.end());
  const Call again(call.op, call.keys, call.stack);
  escape_arguments(again, "the op returns an alias");
  Queue::of(call.device).issue(LibraryCall{[&] { again.redispatch(); }});
}

} // namespace eagerlayout
