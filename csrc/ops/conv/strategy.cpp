#include "ops/conv/strategy.h"

#include <ATen/Parallel.h>

#include "base/calls.h"
#include "base/report.h"
#include "base/state.h"
#include "base/tensors.h"
#include "ops/conv/triton_conv.h"
#include "tensor/operands.h"

namespace eagerlayout {
namespace {

using at::native::ConvBackend;

// The caches of plans. Needs the Lock.
struct ConvPlans {
  KeyMap<std::shared_ptr<const ConvPlan>> by_traits;
  KeyMap<std::shared_ptr<const ConvolutionCall>> by_exact_shapes;
};

bool read_parameter(const c10::IValue& value, size_t dims, int64_t neutral, Dims& parameter) {
  const c10::ArrayRef<c10::IValue> items = value.toListRef();
  if (items.size() != 1 && items.size() != dims) {
    return false;
  }
  parameter.assign(dims == 1 ? 1 : 0, neutral);
  for (size_t dim = 0; dim < dims; ++dim) {
    const c10::IValue& item = items[items.size() == 1 ? 0 : dim];
    if (!item.isInt() || item.toInt() < neutral) {
      return false;
    }
    parameter.push_back(item.toInt());
  }
  return true;
}

// Torch's backend for these operands, if they are valid.
std::optional<ConvBackend>
select_backend(const ConvolutionCall& conv, const at::Tensor& input, const at::Tensor& weight) {
  try {
    return at::native::select_conv_backend(
        input,
        weight,
        std::nullopt,
        c10::fromIntArrayRefSlow(conv.stride),
        c10::fromIntArrayRefSlow(conv.padding),
        c10::fromIntArrayRefSlow(conv.dilation),
        conv.transposed,
        c10::fromIntArrayRefSlow(conv.output_padding),
        conv.groups,
        std::nullopt);
  } catch (const c10::Error&) {
    return std::nullopt;
  }
}

bool loops_over_groups(ConvBackend backend) {
  using enum ConvBackend;
  return contains(
      std::array{Slow2d, SlowDilated2d, SlowDilated3d, SlowTranspose2d, SlowTranspose3d, NnpackSpatial},
      backend);
}

// All that a strategy may depend on besides the backend and the dtype: the fields of
// eagerlayout.ops.conv.strategy.Convolution, by name.
using Trait = std::pair<const char*, int64_t>;

std::shared_ptr<const ConvPlan>
ask_python(const Policy& policy, c10::ArrayRef<Trait> traits, ConvBackend backend, ScalarType dtype) {
  ++counters.python_calls;
  PythonCall python;
  py::dict fields;
  for (const auto& [name, value] : traits) {
    fields[name] = value;
  }
  const py::object answer = policy.rules.attr("plan_convolution")(backend_name(backend), dtype, fields);
  const auto flag = [&](const char* name) { return answer.attr(name).cast<bool>(); };
  return std::make_shared<ConvPlan>(ConvPlan{
      .managed = flag("managed"),
      .channels_last = flag("channels_last"),
      .deferred = flag("deferred"),
      .as_matmul = flag("as_matmul"),
      .im2col = flag("im2col"),
      .generated = flag("generated"),
      .generates_weight_gradient = flag("generates_weight_gradient"),
      .launches_per_size = answer.attr("launches_per_size").cast<int64_t>(),
      .generates_for_norm = flag("generates_for_norm"),
      .has_cudnn_epilogue = flag("has_cudnn_epilogue"),
      .prepacks = flag("prepacks"),
      .add_bias = answer.attr("add_bias").cast<const Primitive*>(),
      .sum_bias = answer.attr("sum_bias").cast<const Primitive*>(),
      .label = answer.attr("label").cast<std::string>()});
}

std::shared_ptr<const ConvPlan> find_conv_plan(
    const Policy& policy,
    const ConvolutionCall& conv,
    ConvBackend backend,
    const at::Tensor& input,
    const at::Tensor& weight) {
  const auto is_input_hidden = [&] {
    const Lock lock;
    return is_hidden(input);
  };
  const Trait traits[] = {
      {"on_gpu", input.is_cuda()},
      {"device_index", input.device().index()},
      {"dims", input.dim() - 2},
      {"in_channels", input.size(1)},
      {"out_channels", weight.size(conv.transposed ? 1 : 0) * (conv.transposed ? conv.groups : 1)},
      {"groups", conv.groups},
      {"taps", c10::multiply_integers(weight.sizes().slice(2))},
      {"stride", c10::multiply_integers(conv.stride)},
      {"dilated", c10::multiply_integers(conv.dilation) != 1},
      {"transposed", conv.transposed},
      {"trains", conv.trains},
      {"elements", int64_t{1} << (std::bit_width(static_cast<uint64_t>(input.numel())) - 1) / 2 * 2},
      {"single_pixel", input.numel() == input.size(0) * input.size(1)},
      {"eager_channels_last", conv.visible_format != at::MemoryFormat::Contiguous},
      {"input_hidden", is_input_hidden()},
      {"cudnn_enabled", conv.flags.cudnn},
      {"deterministic", conv.flags.deterministic},
      {"tf32", conv.flags.tf32}};
  Key key{
      reinterpret_cast<int64_t>(&policy),
      static_cast<int64_t>(backend),
      static_cast<int64_t>(input.scalar_type())};
  for (const Trait& trait : traits) {
    key.push_back(trait.second);
  }
  auto& by_traits = immortal<ConvPlans>().by_traits;
  {
    const Lock lock;
    if (const auto* found = by_traits.find(key)) {
      return *found;
    }
  }
  std::shared_ptr<const ConvPlan> fresh = ask_python(policy, traits, backend, input.scalar_type());
  const Lock lock;
  return by_traits.remember(key, std::move(fresh), limits.kernel_slots);
}

// Returns false for any arguments that would make the real op raise, so that it does.
bool read_arguments(
    const Call& call,
    size_t first,
    const at::Tensor& input,
    const at::Tensor& weight,
    ConvolutionCall& conv) {
  const auto usable = [&](const at::Tensor* tensor) {
    return is_representable(*tensor) && tensor->device() == call.device && tensor->dtype() == input.dtype();
  };
  const int64_t dims = weight.dim() - 2;
  if (dims < 1 || dims > 3 || input.dim() != weight.dim() || !call.argument(first + 5).isInt() ||
      !std::all_of(call.tensors.begin(), call.tensors.end(), usable) ||
      !read_parameter(call.argument(first), dims, 1, conv.stride) ||
      !read_parameter(call.argument(first + 1), dims, 0, conv.padding) ||
      !read_parameter(call.argument(first + 2), dims, 1, conv.dilation) ||
      !read_parameter(call.argument(first + 4), dims, 0, conv.output_padding)) {
    return false;
  }
  conv.transposed = call.argument(first + 3).toBool();
  conv.groups = call.argument(first + 5).toInt();
  conv.trains = call.needs_grad || call.tensors[0] != &input;
  conv.flags = ConvolutionFlags::now();
  for (size_t dim = 0; dim < conv.stride.size(); ++dim) {
    if (conv.output_padding[dim] >= (conv.transposed ? conv.stride[dim] : 1)) {
      return false;
    }
  }
  // In 1d, eager copies an input that is not contiguous. Any other odd strides could choose the format.
  return conv.groups >= 1 &&
      (dims > 1 ||
       (weight.is_contiguous() && !has_odd_contiguous_strides(weight) && !has_odd_contiguous_strides(input)));
}

// Fills in the output's shape, eager's memory format and the plan. Returns false if the op should run as
// stock eager.
bool complete(
    ConvolutionCall& conv,
    const at::Tensor& input,
    const at::Tensor& weight,
    const Policy& policy) {
  const int64_t dims = weight.dim() - 2;
  Dims& output_sizes = conv.output_sizes;
  const auto as_eager_sees = [&](const at::Tensor& tensor) {
    const Dims sizes = lifted_sizes(tensor.sizes());
    const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
    return dims > 1 ? tensor
                    : make_tensor(storage, tensor.scalar_type(), {sizes, row_major_strides(sizes)}, 0);
  };
  const at::Tensor seen_input = as_eager_sees(input), seen_weight = as_eager_sees(weight);
  const std::optional<ConvBackend> backend = select_backend(conv, seen_input, seen_weight);
  if (!backend) {
    return false;
  }
  const IntArrayRef in = seen_input.sizes(), kernel = seen_weight.sizes();
  output_sizes = Dims(IntArrayRef(
      conv.transposed
          ? at::native::conv_input_size(
                in, kernel, conv.padding, conv.output_padding, conv.stride, conv.dilation, conv.groups)
          : at::native::conv_output_size(in, kernel, conv.padding, conv.stride, conv.dilation)));
  if (dims == 1) {
    output_sizes.erase(output_sizes.begin() + 2);
  }
  if (*std::min_element(output_sizes.begin(), output_sizes.end()) < 1) {
    return false;
  }
  // That kernel leaves its result in a storage as large as its input.
  if (*backend == ConvBackend::SlowTranspose3d && c10::multiply_integers(output_sizes) < input.numel()) {
    return false;
  }
  // Torch runs these backends one group at a time, and a slice with odd strides may suggest a format that the
  // whole tensor does not.
  if (conv.groups > 1 && loops_over_groups(*backend) && has_odd_contiguous_strides(input)) {
    return false;
  }
  conv.visible_format = at::native::_determine_backend_memory_format(seen_input, seen_weight, *backend);
  // An operand of shape (N, 1, 1, 1) may suggest channels-last only until it is converted, and the backend
  // then chooses the format again.
  const auto is_column = [](const at::Tensor& operand) { return operand.numel() == operand.size(0); };
  if (conv.visible_format != at::MemoryFormat::Contiguous && (is_column(input) || is_column(weight))) {
    return false;
  }
  conv.plan = find_conv_plan(policy, conv, *backend, input, weight);
  conv.channels_last = conv.plan->channels_last;
  // Not in deterministic mode: the library is the fallback while a kernel compiles, and rounds differently.
  conv.is_depthwise = conv.groups > 1 && weight.size(0) == conv.groups && weight.size(1) == 1;
  conv.generated = conv.plan->generated && !conv.flags.deterministic &&
      TritonConv{conv, input.sizes(), weight.sizes(), input.scalar_type()}.fits_kernel();
  conv.hidden = conv.channels_last && conv.visible_format == at::MemoryFormat::Contiguous;
  return true;
}

Key exact_key(
    const ConvolutionCall& conv,
    const at::Tensor& input,
    const at::Tensor& weight,
    const Policy& policy) {
  Key key{
      reinterpret_cast<int64_t>(&policy),
      input.is_cuda() ? input.device().index() : -1,
      static_cast<int64_t>(input.scalar_type()),
      input.dim(),
      is_hidden(input),
      conv.transposed,
      conv.groups,
      at::get_num_threads(),
      at::globalContext().userEnabledNNPACK(),
      conv.trains,
      conv.flags.bits()};
  for (IntArrayRef words : {input.sizes(), input.strides(), weight.sizes(), weight.strides()}) {
    key.append(words.begin(), words.end());
  }
  for (const Dims* words : {&conv.stride, &conv.padding, &conv.dilation, &conv.output_padding}) {
    key.append(*words);
  }
  return key;
}

} // namespace

std::shared_ptr<const ConvolutionCall> plan_convolution(
    const Call& call,
    size_t first,
    const at::Tensor& input,
    const at::Tensor& weight,
    const Policy& policy) {
  ConvolutionCall conv;
  if (!read_arguments(call, first, input, weight, conv)) {
    return nullptr;
  }
  auto& remembered = immortal<ConvPlans>().by_exact_shapes;
  std::shared_ptr<const ConvolutionCall> planned;
  Key key;
  {
    Lock lock;
    key = exact_key(conv, input, weight, policy);
    if (const auto* found = remembered.find(key)) {
      planned = *found;
    }
  }
  if (!planned) {
    if (!complete(conv, input, weight, policy)) {
      return nullptr;
    }
    planned = std::make_shared<ConvolutionCall>(std::move(conv));
    // Torch picks a backend by more than the key holds, and picks again when the convolution runs. A stale
    // choice can only cost speed, as long as every backend would give a contiguous result. On a GPU, only a
    // depthwise convolution's backend depends on more.
    if ((input.is_cuda() && planned->groups == 1) ||
        (input.suggest_memory_format() == at::MemoryFormat::Contiguous &&
         weight.suggest_memory_format() == at::MemoryFormat::Contiguous)) {
      Lock lock;
      remembered.remember(key, planned, limits.exact_shapes);
    }
  }
  if (process.reporting && !planned->plan->managed) {
    call.why_unfused = intern(planned->plan->label);
  }
  return planned->plan->managed ? planned : nullptr;
}

const char* backend_name(ConvBackend backend) {
#define EAGERLAYOUT_NAME(name) \
  case ConvBackend::name:      \
    return #name
  switch (backend) {
    EAGERLAYOUT_NAME(CudaDepthwise2d);
    EAGERLAYOUT_NAME(CudaDepthwise3d);
    EAGERLAYOUT_NAME(Cudnn);
    EAGERLAYOUT_NAME(CudnnTranspose);
    EAGERLAYOUT_NAME(Empty);
    EAGERLAYOUT_NAME(Mkldnn);
    EAGERLAYOUT_NAME(MkldnnTranspose);
    EAGERLAYOUT_NAME(NnpackSpatial);
    EAGERLAYOUT_NAME(Slow2d);
    EAGERLAYOUT_NAME(Slow3d);
    EAGERLAYOUT_NAME(SlowDilated2d);
    EAGERLAYOUT_NAME(SlowDilated3d);
    EAGERLAYOUT_NAME(SlowTranspose2d);
    EAGERLAYOUT_NAME(SlowTranspose3d);
    default:
      return "Other";
  }
#undef EAGERLAYOUT_NAME
}

} // namespace eagerlayout
