#include "ops/channels_last.h"

#include "base/calls.h"
#include "base/report.h"
#include "tensor/operands.h"

namespace eagerlayout {
namespace {

// Where an op's channels-last kernel is missing or differs from its contiguous one. The fields are bit masks,
// described in eagerlayout.ops.layouts.ChannelsLastLimits.
struct ChannelsLastLimits {
  uint64_t image_ranks, vectors, parameters;
  uint64_t faulty_dtypes, faulty_unless_zero, faulty_without;
  uint64_t clones_unless_positive;
};

ChannelsLastLimits limits_of(const Call& call, const Rule& rule) {
  auto& by_rule = immortal<ska::flat_hash_map<const Rule*, ChannelsLastLimits>>();
  if (const auto found = by_rule.find(&rule); found != by_rule.end()) {
    return found->second;
  }
  ++counters.python_calls;
  PythonCall python;
  const c10::FunctionSchema& schema = call.op.schema();
  const py::object answer =
      rule.policy->rules.attr("channels_last_limits")(schema.name(), schema.overload_name());
  const auto field = [&](const char* name) { return answer.attr(name).cast<uint64_t>(); };
  return by_rule[&rule] = {
             .image_ranks = field("image_ranks"),
             .vectors = field("vectors"),
             .parameters = field("parameters"),
             .faulty_dtypes = field("faulty_dtypes"),
             .faulty_unless_zero = field("faulty_unless_zero"),
             .faulty_without = field("faulty_without"),
             .clones_unless_positive = field("clones_unless_positive")};
}

// Whether both the tensor and a clone of it are contiguous. Some kernels lay out their result as a clone of
// the input, even in its size-1 dimensions.
bool looks_row_major(Strided tensor) {
  return is_row_major(tensor.sizes, tensor.strides) &&
      preserved_strides(tensor) == row_major_strides(tensor.sizes);
}

// Whether constant_pad_nd gives a contiguous result in eager. `amounts` go in pairs, from the last dimension.
// If none is positive, the result is a clone of a slice.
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

bool meets_faulty_kernel(const Call& call, const ChannelsLastLimits& op) {
  const auto is_zero = [](const c10::IValue& item) { return item.isInt() && item.toInt() == 0; };
  bool faulty = has_bit(op.faulty_dtypes, static_cast<size_t>(call.tensors[0]->scalar_type()));
  for (size_t index = 0; index < call.count; ++index) {
    faulty |= has_bit(op.faulty_unless_zero, index) &&
        !std::ranges::all_of(call.argument(index).toListRef(), is_zero);
    faulty |= has_bit(op.faulty_without, index) &&
        !(call.argument(index).isTensor() && call.argument(index).toTensor().defined());
  }
  return faulty;
}

// Whether the images share one dtype, the vectors are contiguous and of that dtype (or float32 beside half
// precision), and the parameters share one dtype. Batch norm rejects or misreads other operands differently
// in each layout.
bool has_regular_operands(const Call& call, const ChannelsLastLimits& op) {
  const ScalarType own = call.tensors[0]->scalar_type();
  const ScalarType wide = at::isReducedFloatingType(own) ? at::kFloat : own;
  std::optional<ScalarType> of_parameters;
  bool regular = true;
  for (size_t index = 0; index < call.count; ++index) {
    for_each_tensor(call.argument(index), [&](const at::Tensor& tensor) {
      const ScalarType dtype = tensor.scalar_type();
      if (has_bit(op.vectors, index)) {
        regular &= (dtype == own || dtype == wide) && tensor.is_contiguous();
      } else if (is_image(tensor)) {
        regular &= dtype == own;
      }
      if (has_bit(op.parameters, index)) {
        regular &= std::exchange(of_parameters, dtype).value_or(dtype) == dtype;
      }
    });
  }
  return regular;
}

} // namespace

bool may_run_channels_last(const Call& call, const Rule& rule) {
  if (rule.constraint != Rule::Constraint::Follows && rule.constraint != Rule::Constraint::ChannelsLast) {
    return false;
  }
  // Besides images, these ATen ops take only vectors. Whether they reject other ranks depends on the layout.
  const auto is_malformed = [](const at::Tensor* tensor) { return tensor->dim() > 1 && !is_image(*tensor); };
  if (std::any_of(call.tensors.begin(), call.tensors.end(), is_malformed) &&
      call.op.schema().name().starts_with("aten::")) {
    return false;
  }
  const ChannelsLastLimits op = limits_of(call, rule);
  bool wanted = false;
  for (size_t index = 0; index < call.count; ++index) {
    bool allowed = !has_bit(op.clones_unless_positive, index) ||
        pads_to_row_major(*call.tensors[0], call.argument(index).toListRef());
    for_each_tensor(call.argument(index), [&](const at::Tensor& tensor) {
      if (is_image(tensor)) {
        allowed &= has_bit(op.image_ranks, tensor.dim()) && !has_bit(rule.written | op.vectors, index) &&
            is_representable(tensor) && looks_row_major({tensor.sizes(), tensor.strides()}) &&
            tensor.suggest_memory_format() == at::MemoryFormat::Contiguous;
        wanted |= allowed && (rule.constraint == Rule::Constraint::ChannelsLast || is_hidden(tensor));
      }
    });
    if (!allowed) {
      return false;
    }
  }
  return wanted && (op.vectors == 0 || has_regular_operands(call, op)) &&
      !(call.device.is_cuda() && meets_faulty_kernel(call, op));
}

} // namespace eagerlayout
