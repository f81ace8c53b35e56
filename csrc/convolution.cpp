#include "torch_headers.h"

#include "convolution.h"
#include "flush.h"
#include "force.h"
#include "values.h"
#include "watch.h"

namespace eagerlayout {
namespace {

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
  const std::shared_ptr<const ConvolutionCall> routed = route_convolution(call, 3, input, weight, policy);
  if (!routed || (bias && !bias->sizes().equals(routed->output_sizes[1]))) {
    return false;
  }
  const ConvolutionCall& conv = *routed;
  const Dims& sizes = conv.output_sizes;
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
    node->call = routed;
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
  const std::shared_ptr<const ConvolutionCall> routed = call.tensors.size() == 3
      ? route_convolution(call, 4, *call.tensors[1], *call.tensors[2], policy)
      : nullptr;
  if (!routed || !call.tensors[0]->sizes().equals(routed->output_sizes)) {
    return false;
  }
  const ConvolutionCall& conv = *routed;
  const Dims& sizes = conv.output_sizes;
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
