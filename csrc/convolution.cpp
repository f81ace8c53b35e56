#include "torch_headers.h"

#include "convolution.h"
#include "flush.h"
#include "folding.h"
#include "force.h"
#include "layer.h"
#include "streams.h"
#include "unfolding.h"
#include "values.h"
#include "watch.h"

namespace eagerlayout {
namespace {

// cuDNN lays out the gradients by what the strides of its operands suggest, once they are in the agreed
// format. With size-1 dimensions an operand can be in one format already and yet suggest the other.
bool may_suggest_another_format(const at::Tensor& operand, const ConvolutionCall& call) {
  if (operand.dim() == 3) {
    return has_odd_contiguous_strides(operand);
  }
  return operand.is_contiguous(call.visible_format) && operand.suggest_memory_format() != call.visible_format;
}

// Until a depthwise kernel of ours is compiled, eager's contiguous one stands in. cuDNN would compile a
// channels-last one for each new shape, while the program waits.
struct BackendLayout {
  explicit BackendLayout(const ConvolutionCall& call) : contiguous(call.is_generated_depthwise()) {}

  at::Tensor enter(const at::Tensor& operand) const {
    return contiguous ? operand.clone(at::MemoryFormat::Contiguous) : operand;
  }
  at::Tensor leave(at::Tensor result) const {
    return contiguous && result.defined() ? result.contiguous(at::MemoryFormat::ChannelsLast)
                                          : std::move(result);
  }

  const bool contiguous;
};

// By a generated kernel with no bias and no tail, as training needs. Undefined if the backend must make the
// result. Needs the Lock.
at::Tensor run_bare(
    const Layer& layer,
    Layer::Result result,
    const at::Tensor& source,
    const at::Tensor& other,
    const Policy& policy) {
  if (!layer.wants_kernel(result)) {
    return {};
  }
  OnDefaultStream stream(source.device());
  const Kernel* kernel = kernel_of(find_plan(layer.key(result, false), source.device(), policy), policy);
  return kernel ? layer.run(*kernel, result, {source, other}) : at::Tensor();
}

// The gradients of the input, the weight and the bias, from lifted operands.
std::array<at::Tensor, 3>
convolve_backward(const ConvolutionCall& call, const at::Tensor (&operands)[3], std::array<bool, 3> wanted) {
  const auto& [grad, input, weight] = operands;
  std::array<at::Tensor, 3> grads;
  const bool is_matmul = call.is_matmul();
  const bool input_by_matmul = is_matmul && std::exchange(wanted[0], false);
  const bool weight_by_matmul = is_matmul && std::exchange(wanted[1], false);
  if (wanted[0] || wanted[1] || wanted[2]) {
    const BackendLayout layout(call);
    std::tie(grads[0], grads[1], grads[2]) = at::convolution_backward(
        layout.enter(grad),
        layout.enter(input),
        layout.enter(weight),
        IntArrayRef(call.output_sizes[1]),
        call.stride,
        call.padding,
        call.dilation,
        call.transposed,
        call.output_padding,
        call.groups,
        wanted);
    grads[0] = layout.leave(std::move(grads[0]));
  }
  if (input_by_matmul) {
    grads[0] = as_image(at::mm(as_rows(grad), as_rows(weight)), input.sizes());
  }
  if (weight_by_matmul) {
    grads[1] = as_image(at::mm(as_columns(grad), as_rows(input)), weight.sizes());
  }
  return grads;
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

void note_convolution(const ConvolutionCall& call, int64_t bytes) {
  counters.hidden_convs += call.hidden;
  if (reporting) {
    report("convolution", call.route->label, bytes);
  }
}

at::Tensor as_rows(const at::Tensor& image) {
  const int64_t channels = image.size(1);
  return restride(image, {image.numel() / channels, channels}, {channels, 1});
}

at::Tensor as_columns(const at::Tensor& image) {
  const int64_t channels = image.size(1);
  return restride(image, {channels, image.numel() / channels}, {1, channels});
}

at::Tensor as_image(const at::Tensor& rows, IntArrayRef like) {
  Dims sizes(like);
  sizes[1] = rows.size(1);
  return restride(rows, sizes, channels_last_strides(sizes));
}

at::Tensor convolve(
    const ConvolutionCall& call,
    const at::Tensor& input,
    const at::Tensor& weight,
    const at::Tensor& bias) {
  if (call.is_matmul()) {
    const at::Tensor rows = as_rows(input), columns = as_columns(weight);
    return as_image(bias.defined() ? at::addmm(bias, rows, columns) : at::mm(rows, columns), input.sizes());
  }
  const BackendLayout layout(call);
  return layout.leave(
      at::_convolution(
          layout.enter(input),
          layout.enter(weight),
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
          call.flags.tf32));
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
  const std::shared_ptr<const ConvolutionCall> routed = route_convolution(call, 3, input, weight, policy);
  if (!routed || (bias && !bias->sizes().equals(routed->output_sizes[1]))) {
    return false;
  }
  const ConvolutionCall& conv = *routed;
  const Dims& sizes = conv.output_sizes;
  const Dims visible = format_strides(sizes, conv.visible_format);
  at::Tensor result;
  if (conv.route->deferred && !call.needs_grad) {
    const CallLock lock(call, rule);
    auto node = make_node(Node::Kind::Convolution, sizes, input.scalar_type(), call.device);
    if (conv.route->unfolds) {
      Unfolded unfolded(conv, value_of(input), weight_of(weight));
      node->add_input(std::move(unfolded.input));
      node->add_input(std::move(unfolded.weight));
      node->call = std::make_shared<ConvolutionCall>(std::move(unfolded.call));
    } else {
      const Cell* cell = cell_of(input);
      const bool input_waits = cell && may_fold_later(*cell->node);
      node->add_input(input_waits ? value_of(input) : value_as(input, conv.layout(input.sizes()), policy));
      node->add_input(weight_of(weight));
      node->call = routed;
    }
    if (bias) {
      node->add_input(weight_of(*bias));
    }
    node->rearranged = conv.hidden;
    node->awaits_convolution = true;
    node->from_rsqrt = false;
    // Half-precision weights are not scaled, so only a kernel could take in what follows.
    node->foldable = policy.compiles(call.device) || !at::isReducedFloatingType(node->dtype);
    result = make_lazy(std::move(node), visible, policy);
    protect_borrowed();
    limit_pinned_memory();
  } else {
    const bool fuses_bias = bias && conv.route->add_bias;
    const Layer layer{conv, input.sizes(), weight.sizes(), input.scalar_type()};
    at::Tensor operands[3], output;
    {
      const CallLock lock(call, rule);
      operands[1] = conv.lift(read_as(weight, layer.weight_strides(), policy));
      operands[0] = conv.lift(read_as(input, conv.layout(input.sizes()), policy));
      operands[2] = bias && !fuses_bias ? read_as(*bias, 1, policy) : at::Tensor();
      settle_waiting_sums();
      output = run_bare(layer, Layer::Result::Output, operands[0], operands[1], policy);
    }
    note_convolution(conv, c10::multiply_integers(sizes) * input.itemsize());
    CleanDispatch dispatch;
    if (!output.defined()) {
      output = convolve(conv, operands[0], operands[1], operands[2]);
    }
    const CallLock lock(call, rule);
    result = make_lazy(
        convolution_result(conv, output, sizes, fuses_bias ? value_of(*bias) : NodePtr()), visible, policy);
    protect_borrowed();
    limit_pinned_memory();
  }
  call.finish(std::move(result));
  return true;
}

bool run_convolution_backward(const Call& call, const Rule& rule) {
  const Policy& policy = *rule.policy;
  const std::shared_ptr<const ConvolutionCall> routed = call.tensors.size() == 3
      ? route_convolution(call, 4, *call.tensors[1], *call.tensors[2], policy)
      : nullptr;
  if (!routed || !call.tensors[0]->sizes().equals(routed->output_sizes)) {
    return false;
  }
  const ConvolutionCall& conv = *routed;
  const Dims& sizes = conv.output_sizes;
  if (call.device.is_cuda() &&
      (may_suggest_another_format(*call.tensors[0], conv) ||
       may_suggest_another_format(*call.tensors[1], conv))) {
    return false;
  }
  const c10::ArrayRef<c10::IValue> mask = call.argument(10).toListRef();
  const bool fuses_bias = mask[2].toBool() && conv.route->sum_bias;
  const Layer layer{conv, call.tensors[1]->sizes(), call.tensors[2]->sizes(), call.tensors[1]->scalar_type()};
  at::Tensor operands[3], results[3], generated[2];
  {
    const CallLock lock(call, rule);
    for (size_t i = 0; i < 3; ++i) {
      const Dims strides = i == 2 ? layer.weight_strides() : conv.layout(call.tensors[i]->sizes());
      operands[i] = conv.lift(read_as(*call.tensors[i], strides, policy));
    }
    settle_waiting_sums();
    // Unless that would borrow the gradient, the sum waits, and so takes in autocast's cast.
    if (fuses_bias) {
      const uint32_t all_but_channels = ((1u << sizes.size()) - 1) & ~2u;
      NodePtr sum =
          make_reduction(*conv.route->sum_bias, value_of(*call.tensors[0]), all_but_channels, false, {});
      if (!cell_of(*call.tensors[0])) {
        force(sum, std::nullopt, policy);
      }
      results[2] = make_lazy(std::move(sum), 1, policy);
    }
    if (mask[0].toBool()) {
      generated[0] = run_bare(layer, Layer::Result::InputGradient, operands[0], operands[2], policy);
    }
    if (mask[1].toBool()) {
      generated[1] = run_bare(layer, Layer::Result::WeightGradient, operands[1], operands[0], policy);
    }
  }
  note_convolution(conv, operands[0].nbytes());
  {
    CleanDispatch dispatch;
    const auto is_missing = [&](size_t i) { return mask[i].toBool() && !generated[i].defined(); };
    const std::array<at::Tensor, 3> grads =
        convolve_backward(conv, operands, {is_missing(0), is_missing(1), mask[2].toBool() && !fuses_bias});
    Lock lock;
    for (size_t i = 0; i < 2; ++i) {
      if (const at::Tensor& grad = generated[i].defined() ? generated[i] : grads[i]; grad.defined()) {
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
      results[2] = grads[2];
    }
    limit_pinned_memory();
  }
  call.finish(results);
  return true;
}

} // namespace eagerlayout
