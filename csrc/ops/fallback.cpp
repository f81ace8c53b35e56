#include "ops/fallback.h"

#include "base/tensors.h"
#include "base/torch_versions.h"
#include "device/queue.h"
#include "device/write_hook.h"
#include "eval/cached_weights.h"
#include "ir/weight_cache.h"
#include "ops/channels_last.h"
#include "ops/op_scope.h"
#include "tensor/lazy_tensor.h"
#include "tensor/operands.h"

namespace eagerlayout {
namespace {

using Constraint = Rule::Constraint;

at::Tensor read_only_alias(const at::Tensor& tensor, const Rule& rule, bool channels_last) {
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

bool may_alias(const at::Tensor& result, c10::ArrayRef<const c10::StorageImpl*> storages) {
  const c10::StorageImpl* storage = result.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  return result.layout() != at::kStrided || result.is_nested() || contains(storages, storage);
}

void wrap_results(const Call& call, const Policy& policy, bool channels_last, Pass pass) {
  const bool adopts = !call.tensors.empty() && policy.defers(call.device);
  if (!adopts && !channels_last && !call.needs_grad) {
    return;
  }
  Lock lock;
  replace_results(call, [&](const at::Tensor& result) -> at::Tensor {
    const bool hides = channels_last && is_image(result) && result.layout() == at::kStrided;
    const bool adoptable = is_adoptable(result) && result.device() == call.device;
    if (hides) {
      counters.restores += !adoptable && !result.is_contiguous();
      const Dims visible = row_major_strides(result.sizes());
      return adoptable ? adopt(result, visible, pass, policy)
                       : Queue::of(call.device).submit(LibraryCall{[&] {
                           return result.clone(at::MemoryFormat::Contiguous);
                         }});
    }
    if (adoptable && adopts) {
      return adopt(result, result.strides(), pass, policy);
    }
    return adoptable && call.needs_grad ? cheap_to_save(result) : at::Tensor();
  });
}

} // namespace

void escape_arguments(const Call& call, const char* reason) {
  for (const at::Tensor* tensor : call.tensors) {
    escape(*tensor, reason);
  }
}

void run_on_metadata(const Call& call) {
  for (size_t index = 0; call.any_lazy && index < call.count; ++index) {
    replace_tensors(call.argument(index), [](const at::Tensor& tensor) {
      return has_lazy_storage(tensor) ? metadata_only(tensor) : at::Tensor();
    });
  }
  call.redispatch();
}

void run_on_aliases(const Call& call, const Rule& rule) {
  for (size_t index = 0; rule.written != 0 && index < call.count; ++index) {
    if (has_bit(rule.written, index)) {
      for_each_tensor(
          call.argument(index), [](const at::Tensor& tensor) { escape(tensor, "written in place"); });
    }
  }
  c10::SmallVector<std::pair<size_t, c10::IValue>, 4> originals;
  c10::SmallVector<const c10::StorageImpl*, 8> lent;
  const auto substitute = [&](size_t index, auto make) {
    const auto lend = [&](const at::Tensor& tensor) {
      at::Tensor other = make(tensor);
      if (other.defined()) {
        lent.push_back(other.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
      }
      return other;
    };
    if (auto original = replace_tensors(call.argument(index), lend)) {
      originals.emplace_back(index, std::move(*original));
    }
  };
  const auto is_armed = [](const at::Tensor* tensor) {
    return !kTripsInParallel && tensor->is_cpu() &&
        may_be_armed(*tensor->unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
  };
  bool channels_last = false;
  Pass pass = 0;
  if (call.any_lazy || rule.constraint == Constraint::ChannelsLast ||
      std::any_of(call.tensors.begin(), call.tensors.end(), is_armed)) {
    OpScope scope(call, rule);
    channels_last = may_run_channels_last(call, rule);
    pass = call.pass();
    for (size_t index = 0; index < call.count; ++index) {
      if (has_bit(rule.written, index)) {
        continue;
      }
      substitute(index, [&](const at::Tensor& tensor) {
        if (LazyStorage* lazy =
                has_bit(rule.weights, index) && !call.needs_grad ? lazy_storage_of(tensor) : nullptr) {
          use_weight_cache(lazy->node, lazy->strides, Admit::SeenBefore, pass, *rule.policy);
        }
        at::Tensor other = read_only_alias(tensor, rule, channels_last);
        // Reading the argument may have run a deferred convolution, which may have begun a forward pass.
        if (const LazyStorage* lazy = other.defined() ? lazy_storage_of(tensor) : nullptr) {
          pass = std::max(pass, lazy->node->pass);
        }
        if (!other.defined() && is_armed(&tensor)) {
          const Strided geometry{tensor.sizes(), tensor.strides()};
          other = make_tensor(
              unguarded(tensor.storage()), tensor.scalar_type(), geometry, tensor.storage_offset());
        }
        return other;
      });
    }
    scope.run_now();
    scope.commit();
  }
  const bool functional = !call.op.schema().is_mutable();
  // The kernel pops its arguments, so keep them in case it has to run again.
  c10::SmallVector<c10::IValue, 8> arguments;
  if (functional && !lent.empty()) {
    arguments.append(call.stack.begin() + call.base, call.stack.end());
  }
  Queue::of(call.device).submit(LibraryCall{[&] { call.redispatch(); }});
  if (!functional) {
    return;
  }
  bool aliased = false;
  for (size_t i = call.base; !lent.empty() && i < call.stack.size(); ++i) {
    for_each_tensor(call.stack[i], [&](const at::Tensor& result) { aliased |= may_alias(result, lent); });
  }
  if (!aliased) {
    arguments.clear();
    return wrap_results(call, *rule.policy, channels_last, pass);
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
  Queue::of(call.device).submit(LibraryCall{[&] { again.redispatch(); }});
}

} // namespace eagerlayout
