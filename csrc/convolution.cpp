#include "torch_headers.h"

#include "convolution.h"
#include "flush.h"
#include "force.h"
#include "values.h"
#include "watch.h"

namespace eagerlayout {
namespace {

using at::native::ConvBackend;

Dims lifted_sizes(IntArrayRef sizes) {
  Dims lifted(sizes);
  if (lifted.size() == 3) {
    lifted.insert(lifted.begin() + 2, 1);
  }
  return lifted;
}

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

std::shared_ptr<const Route>
ask_python(const Policy& policy, const Key& key, ConvBackend backend, ScalarType dtype) {
  ++counters.python_calls;
  PythonCall python;
  const py::object answer =
      policy.rules.attr("route")(backend_name(backend), dtype, IntArrayRef(key).slice(2).vec());
  const auto flag = [&](const char* name) { return answer.attr(name).cast<bool>(); };
  return std::make_shared<Route>(Route{
      flag("managed"),
      flag("channels_last"),
      flag("deferred"),
      flag("fuses_relu"),
      flag("fuses_residual"),
      flag("prepacks"),
      answer.attr("add_bias").cast<const Primitive*>(),
      answer.attr("sum_bias").cast<const Primitive*>(),
      answer.attr("label").cast<std::string>()});
}

// The key's words after the first two are the fields of eagerlayout.layout.routing.Convolution.
std::shared_ptr<const Route> find_route(
    const Policy& policy,
    const ConvolutionCall& conv,
    ConvBackend backend,
    const at::Tensor& input,
    const at::Tensor& weight) {
  const auto all_one = [](const Dims& values) { return c10::multiply_integers(values) == 1; };
  const int64_t taps = c10::multiply_integers(weight.sizes().slice(2));
  Key key{
      static_cast<int64_t>(backend),
      static_cast<int64_t>(input.scalar_type()),
      input.is_cuda(),
      input.dim() - 2,
      input.size(1),
      weight.size(conv.transposed ? 1 : 0) * (conv.transposed ? conv.groups : 1),
      conv.groups,
      taps,
      c10::multiply_integers(conv.stride),
      !all_one(conv.dilation),
      conv.transposed,
      int64_t{1} << (std::bit_width(static_cast<uint64_t>(input.numel())) - 1) / 2 * 2,
      conv.visible_format != at::MemoryFormat::Contiguous,
      false,
      conv.flags.cudnn,
      conv.flags.tf32};
  for (std::shared_ptr<const Route> fresh;; fresh = ask_python(policy, key, backend, input.scalar_type())) {
    Lock lock;
    if (fresh) {
      if (static_cast<int64_t>(policy.routes.size()) >= limits.plans) {
        policy.routes.clear();
      }
      return policy.routes[IntArrayRef(key).vec()] = fresh;
    }
    key[key.size() - 3] = is_hidden(input);
    if (const auto found = policy.routes.find(IntArrayRef(key)); found != policy.routes.end()) {
      return found->second;
    }
  }
}

// Reads the arguments from `stride` on, which forward and backward share, and finds the route and the
// output's shape. Whatever would make the real op raise is left to it.
bool prepare(
    const Call& call,
    const Policy& policy,
    size_t first,
    const at::Tensor& input,
    const at::Tensor& weight,
    ConvolutionCall& conv,
    Dims& output_sizes) {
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
  conv.flags = ConvolutionFlags::now();
  for (size_t dim = 0; dim < conv.stride.size(); ++dim) {
    if (conv.output_padding[dim] >= (conv.transposed ? conv.stride[dim] : 1)) {
      return false;
    }
  }
  // In 1d, eager copies an input that is not contiguous. Any other odd strides could choose the format.
  const auto is_canonical = [](const at::Tensor& tensor) {
    return tensor.strides().equals(row_major_strides(tensor.sizes()));
  };
  if (conv.groups < 1 ||
      (dims == 1 && (!is_canonical(weight) || (input.is_contiguous() && !is_canonical(input))))) {
    return false;
  }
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
  conv.visible_format = at::native::_determine_backend_memory_format(seen_input, seen_weight, *backend);
  conv.route = find_route(policy, conv, *backend, input, weight);
  conv.channels_last = conv.route->channels_last;
  conv.hidden = conv.channels_last && conv.visible_format == at::MemoryFormat::Contiguous;
  if (reporting && !conv.route->managed) {
    report("convolution", conv.route->label, c10::multiply_integers(output_sizes) * input.itemsize());
  }
  return conv.route->managed;
}

NodePtr weight_of(const at::Tensor& tensor) {
  return cell_of(tensor) ? value_of(tensor) : borrow_weight(tensor);
}

NodePtr result_node(const at::Tensor& result, IntArrayRef sizes) {
  NodePtr node = make_buffer(result.dim() == static_cast<int64_t>(sizes.size()) ? result : result.squeeze(2));
  TORCH_INTERNAL_ASSERT(sizes.equals(node->sizes));
  return node;
}

} // namespace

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

ConvolutionFlags ConvolutionFlags::now() {
  const at::Context& context = at::globalContext();
  return {
      context.benchmarkCuDNN(),
      context.deterministicCuDNN() || context.deterministicAlgorithms(),
      context.userEnabledCuDNN(),
      context.allowTF32CuDNN(at::Float32Op::CONV),
      context.userEnabledMkldnn()};
}

at::Tensor ConvolutionCall::lift(const at::Tensor& operand) const {
  if (operand.dim() != 3) {
    return operand;
  }
  const Dims sizes = lifted_sizes(operand.sizes());
  return make_tensor(
      operand.storage(), operand.scalar_type(), {sizes, layout(sizes)}, operand.storage_offset());
}

void note_convolution(const ConvolutionCall& call, int64_t bytes) {
  counters.hidden_convs += call.hidden;
  if (reporting) {
    report("convolution", call.route->label, bytes);
  }
}

at::Tensor convolve(
    const ConvolutionCall& call,
    const at::Tensor& input,
    const at::Tensor& weight,
    const at::Tensor& bias) {
  return at::_convolution(
      input,
      weight,
      bias,
      call.stride,
      call.padding,
      call.dilation,
      call.transposed,
      call.output_padding,
      call.groups,
      call.flags.benchmark,
      call.flags.deterministic,
      call.flags.cudnn,
      call.flags.tf32);
}

NodePtr
convolution_result(const ConvolutionCall& call, const at::Tensor& result, IntArrayRef sizes, NodePtr bias) {
  NodePtr node = result_node(result, sizes);
  node->rearranged = call.hidden;
  if (!bias) {
    return node;
  }
  Dims shape(sizes.size() - 1, 1);
  shape[0] = sizes[1];
  return make_pointwise(*call.route->add_bias, sizes, {node, make_reshape(std::move(bias), shape)}, {});
}

bool run_convolution(const Call& call, const Rule& rule) {
  const Policy& policy = *rule.policy;
  if (!call.argument(0).toTensor().defined() || !call.argument(1).toTensor().defined()) {
    return false;
  }
  const at::Tensor &input = *call.tensors[0], &weight = *call.tensors[1];
  const at::Tensor* bias = call.tensors.size() > 2 ? call.tensors[2] : nullptr;
  ConvolutionCall conv;
  Dims sizes;
  if (!prepare(call, policy, 3, input, weight, conv, sizes) || (bias && !bias->sizes().equals(sizes[1]))) {
    return false;
  }
  const Dims visible = format_strides(sizes, conv.visible_format);
  at::Tensor result;
  if (conv.route->deferred && !call.needs_grad) {
    Lock lock;
    auto node = c10::make_intrusive<Node>(Node::Kind::Convolution, sizes, input.scalar_type(), call.device);
    node->add_input(value_as(input, conv.layout(input.sizes()), policy));
    node->add_input(weight_of(weight));
    if (bias) {
      node->add_input(weight_of(*bias));
    }
    node->rearranged = conv.hidden;
    node->foldable = node->awaits_convolution = true;
    node->call = std::make_shared<ConvolutionCall>(std::move(conv));
    result = make_lazy(std::move(node), visible, policy);
    protect_borrowed();
    limit_pinned_memory();
  } else {
    const bool fuses_bias = bias && conv.route->add_bias;
    at::Tensor operands[3];
    {
      Lock lock;
      operands[1] = conv.lift(read_as(weight, conv.layout(weight.sizes()), policy));
      operands[0] = conv.lift(read_as(input, conv.layout(input.sizes()), policy));
      operands[2] = bias && !fuses_bias ? read_as(*bias, 1, policy) : at::Tensor();
    }
    note_convolution(conv, c10::multiply_integers(sizes) * input.itemsize());
    CleanDispatch dispatch;
    const at::Tensor output = convolve(conv, operands[0], operands[1], operands[2]);
    Lock lock;
    result = make_lazy(
        convolution_result(conv, output, sizes, fuses_bias ? value_of(*bias) : NodePtr()), visible, policy);
    protect_borrowed();
    limit_pinned_memory();
  }
  call.finish(result);
  return true;
}

bool run_convolution_backward(const Call& call, const Rule& rule) {
  const Policy& policy = *rule.policy;
  ConvolutionCall conv;
  Dims sizes;
  if (call.tensors.size() != 3 ||
      !prepare(call, policy, 4, *call.tensors[1], *call.tensors[2], conv, sizes) ||
      !call.tensors[0]->sizes().equals(sizes)) {
    return false;
  }
  const c10::ArrayRef<c10::IValue> mask = call.argument(10).toListRef();
  const bool fuses_bias = mask[2].toBool() && conv.route->sum_bias;
  at::Tensor operands[3], results[3];
  {
    Lock lock;
    for (size_t i = 0; i < 3; ++i) {
      operands[i] = conv.lift(read_as(*call.tensors[i], conv.layout(call.tensors[i]->sizes()), policy));
    }
    if (fuses_bias) {
      const uint32_t all_but_channels = ((1u << sizes.size()) - 1) & ~2u;
      NodePtr sum =
          make_reduction(*conv.route->sum_bias, value_of(*call.tensors[0]), all_but_channels, false, {});
      force(sum, std::nullopt, policy);
      results[2] = make_lazy(std::move(sum), 1, policy);
    }
  }
  note_convolution(conv, operands[0].nbytes());
  {
    CleanDispatch dispatch;
    const auto [input_grad, weight_grad, bias_grad] = at::convolution_backward(
        operands[0],
        operands[1],
        operands[2],
        IntArrayRef(sizes[1]),
        conv.stride,
        conv.padding,
        conv.dilation,
        conv.transposed,
        conv.output_padding,
        conv.groups,
        {mask[0].toBool(), mask[1].toBool(), mask[2].toBool() && !fuses_bias});
    Lock lock;
    for (size_t i = 0; i < 2; ++i) {
      if (const at::Tensor& grad = i == 0 ? input_grad : weight_grad; grad.defined()) {
        const IntArrayRef shape = call.tensors[i + 1]->sizes();
        NodePtr node = result_node(grad, shape);
        // A weight's gradient is bound to end up in eager's layout: that copy is planned, and no restore.
        results[i] = make_lazy(
            i == 1 && conv.hidden ? make_copy(std::move(node)) : node,
            format_strides(shape, conv.visible_format),
            policy);
      }
    }
    if (!fuses_bias) {
      results[2] = bias_grad;
    }
    limit_pinned_memory();
  }
  call.finish(results);
  return true;
}

} // namespace eagerlayout
