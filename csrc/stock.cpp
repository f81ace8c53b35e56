#include "torch_headers.h"

#include "constants.h"
#include "flush.h"
#include "stock.h"
#include "tripwire.h"
#include "values.h"

namespace eagerlayout {
namespace {

using Constraint = Rule::Constraint;

bool is_image(const at::Tensor& tensor) {
  return tensor.dim() == 4 || tensor.dim() == 5;
}

// Some kernels lay out their result as a clone of the input, even in its size-1 dimensions.
bool looks_row_major(Strided tensor) {
  return is_row_major(tensor.sizes, tensor.strides) &&
      preserved_strides(tensor) == row_major_strides(tensor.sizes);
}

// `amounts` go in pairs, from the last dimension. If none is positive, the result is a clone of a slice.
bool pads_to_row_major(const at::Tensor& input, c10::ArrayRef<c10::IValue> amounts) {
  Dims sizes(input.sizes());
  if (sizes.empty() || amounts.size() > 2 * sizes.size() ||
      !std::ranges::all_of(amounts, &c10::IValue::isInt)) {
    return false;
  }
  for (size_t i = 0; i < amounts.size(); ++i) {
    if (amounts[i].toInt() > 0) {
      return true;
    }
    sizes[sizes.size() - 1 - i / 2] += amounts[i].toInt();
  }
  return std::ranges::min(sizes) > 0 && looks_row_major({sizes, input.strides()});
}

bool meets_faulty_kernel(const Call& call, const Rule& rule) {
  const auto is_zero = [](const c10::IValue& item) { return item.isInt() && item.toInt() == 0; };
  bool faulty = has_bit(rule.faulty_dtypes, static_cast<size_t>(call.tensors[0]->scalar_type()));
  for (size_t index = 0; index < call.count; ++index) {
    faulty |= has_bit(rule.faulty_unless_zero, index) &&
        !std::ranges::all_of(call.argument(index).toListRef(), is_zero);
    faulty |= has_bit(rule.faulty_without, index) &&
        !(call.argument(index).isTensor() && call.argument(index).toTensor().defined());
  }
  return faulty;
}

// Images in one dtype, contiguous vectors in that or its wider one, and parameters all alike. Which other
// operands batch norm rejects or misreads depends on the layout.
bool has_regular_operands(const Call& call, const Rule& rule) {
  const ScalarType own = call.tensors[0]->scalar_type();
  const ScalarType wide = at::isReducedFloatingType(own) ? at::kFloat : own;
  std::optional<ScalarType> of_parameters;
  bool regular = true;
  for (size_t index = 0; index < call.count; ++index) {
    for_each_tensor(call.argument(index), [&](const at::Tensor& tensor) {
      const ScalarType dtype = tensor.scalar_type();
      if (has_bit(rule.vectors, index)) {
        regular &= (dtype == own || dtype == wide) && tensor.is_contiguous();
      } else if (is_image(tensor)) {
        regular &= dtype == own;
      }
      if (has_bit(rule.parameters, index)) {
        regular &= std::exchange(of_parameters, dtype).value_or(dtype) == dtype;
      }
    });
  }
  return regular;
}

// Whether the op may run channels-last. Its results are known to be contiguous in eager only if every image
// that it reads looks so.
bool may_run_channels_last(const Call& call, const Rule& rule) {
  if (rule.constraint != Constraint::Follows && rule.constraint != Constraint::ChannelsLast) {
    return false;
  }
  // Beside images, ATen's ops take only vectors. Which of the others they reject depends on the layout.
  const auto is_malformed = [](const at::Tensor* tensor) { return tensor->dim() > 1 && !is_image(*tensor); };
  if (std::any_of(call.tensors.begin(), call.tensors.end(), is_malformed) &&
      call.op.schema().name().starts_with("aten::")) {
    return false;
  }
  bool wanted = false;
  for (size_t index = 0; index < call.count; ++index) {
    bool allowed = !has_bit(rule.clones_unless_positive, index) ||
        pads_to_row_major(*call.tensors[0], call.argument(index).toListRef());
    for_each_tensor(call.argument(index), [&](const at::Tensor& tensor) {
      if (is_image(tensor)) {
        allowed &= has_bit(rule.image_ranks, tensor.dim()) && !has_bit(rule.written | rule.vectors, index) &&
            is_representable(tensor) && looks_row_major({tensor.sizes(), tensor.strides()}) &&
            tensor.suggest_memory_format() == at::MemoryFormat::Contiguous;
        wanted |= allowed && (rule.constraint == Constraint::ChannelsLast || is_hidden(tensor));
      }
    });
    if (!allowed) {
      return false;
    }
  }
  return wanted && (rule.vectors == 0 || has_regular_operands(call, rule)) &&
      !(call.device.is_cuda() && meets_faulty_kernel(call, rule));
}

at::Tensor stand_in(const at::Tensor& tensor, const Rule& rule, bool channels_last, const char* reason) {
  if (channels_last && is_image(tensor)) {
    return read_as(tensor, channels_last_strides(tensor.sizes()), *rule.policy);
  }
  if (!cell_of(tensor)) {
    return {};
  }
  if (rule.constraint == Constraint::Dense && is_representable(tensor)) {
    return read_dense(tensor, *rule.policy);
  }
  if (rule.constraint == Constraint::Contiguous && is_representable(tensor) && !tensor.is_contiguous()) {
    return read_as(tensor, row_major_strides(tensor.sizes()), *rule.policy);
  }
  return read_visible(tensor, reason);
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
      return adoptable ? adopt(result, visible, pass, policy) : result.clone(at::MemoryFormat::Contiguous);
    }
    if (adoptable && adopts) {
      return adopt(result, result.strides(), pass, policy);
    }
    return adoptable && call.needs_grad ? cheap_to_save(result) : at::Tensor();
  });
}

} // namespace

void expose_arguments(const Call& call, const char* reason) {
  for (const at::Tensor* tensor : call.tensors) {
    expose(*tensor, reason);
  }
}

void run_on_metadata(const Call& call) {
  for (size_t index = 0; call.any_cell && index < call.count; ++index) {
    replace_tensors(call.argument(index), [](const at::Tensor& tensor) {
      return has_cell(tensor) ? shell_of(tensor) : at::Tensor();
    });
  }
  call.redispatch();
}

void run_on_stand_ins(const Call& call, const Rule& rule, const char* reason) {
  for (size_t index = 0; rule.written != 0 && index < call.count; ++index) {
    if (has_bit(rule.written, index)) {
      for_each_tensor(
          call.argument(index), [](const at::Tensor& tensor) { expose(tensor, "written in place"); });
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
  if (call.any_cell || rule.constraint == Constraint::ChannelsLast ||
      std::any_of(call.tensors.begin(), call.tensors.end(), is_armed)) {
    const CallLock lock(call, rule);
    channels_last = may_run_channels_last(call, rule);
    pass = call.pass();
    for (size_t index = 0; index < call.count; ++index) {
      if (has_bit(rule.written, index)) {
        continue;
      }
      substitute(index, [&](const at::Tensor& tensor) {
        if (Cell* cell = has_bit(rule.weights, index) && !call.needs_grad ? cell_of(tensor) : nullptr) {
          reuse_constant(cell->node, cell->strides, Admit::SeenBefore, pass, *rule.policy);
        }
        at::Tensor other = stand_in(tensor, rule, channels_last, reason);
        // A convolution that has only now run may have begun a pass.
        if (const Cell* cell = other.defined() ? cell_of(tensor) : nullptr) {
          pass = std::max(pass, cell->node->pass);
        }
        if (!other.defined() && is_armed(&tensor)) {
          const Strided geometry{tensor.sizes(), tensor.strides()};
          other = make_tensor(
              unguarded(tensor.storage()), tensor.scalar_type(), geometry, tensor.storage_offset());
        }
        return other;
      });
    }
    settle_waiting_sums();
    limit_pinned_memory();
  }
  const bool functional = !call.op.schema().is_mutable();
  // What the kernel consumes, should it have to run again.
  c10::SmallVector<c10::IValue, 8> arguments;
  if (functional && !lent.empty()) {
    arguments.append(call.stack.begin() + call.base, call.stack.end());
  }
  call.redispatch();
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
  // The result is a view that the schema did not declare, and must be one of the program's own tensor.
  // An op's recipes know when it returns one, and still serve its other calls.
  if (!rule.has_recipes) {
    rule.kind = Rule::Kind::Opaque;
  }
  call.stack.resize(call.base);
  for (auto& [index, original] : originals) {
    arguments[index] = std::move(original);
  }
  call.stack.insert(call.stack.end(), arguments.begin(), arguments.end());
  const Call again(call.op, call.keys, call.stack);
  expose_arguments(again, "the op returns an alias");
  again.redispatch();
}

} // namespace eagerlayout
