#include "ops/conv/convolution.h"

#include "base/tensors.h"
#include "device/kernel.h"
#include "device/kernel_cache.h"
#include "device/streams.h"
#include "eval/evaluate.h"
#include "ops/conv/folding.h"
#include "ops/conv/im2col.h"
#include "ops/conv/library.h"
#include "ops/conv/params.h"
#include "ops/conv/strategy.h"
#include "ops/conv/triton_conv.h"
#include "ops/op_scope.h"
#include "tensor/lazy_tensor.h"
#include "tensor/operands.h"

namespace eagerlayout {
namespace {

// cuDNN lays out the gradients by its operands' suggest_memory_format(), after converting them to the format
// that torch chose. With size-1 dimensions, an operand can need no conversion and yet suggest the other
// format.
bool may_suggest_another_format(const at::Tensor& operand, const ConvolutionCall& call) {
  if (operand.dim() == 3) {
    return has_odd_contiguous_strides(operand);
  }
  return operand.is_contiguous(call.visible_format) && operand.suggest_memory_format() != call.visible_format;
}

// Runs a Triton convolution with no bias and no epilogue, as training needs. Not set if the library must
// compute the result instead. Needs the Lock.
Operand run_bare(
    const TritonConv& triton,
    TritonConv::Result result,
    const Operand& source,
    const Operand& other,
    const Policy& policy) {
  if (!triton.wants_kernel(result)) {
    return {};
  }
  const c10::Device device = source.storage.device();
  const QueueScope on_queue(Lane::current(device));
  const Kernel* kernel = kernel_of(find_kernel_slot(triton.key(result, false), device, policy), policy);
  return kernel ? triton.run(*kernel, result, {source, other}, policy) : Operand();
}

NodePtr defer(
    std::shared_ptr<const ConvolutionCall> conv,
    const at::Tensor& input,
    const at::Tensor& weight,
    const at::Tensor* bias,
    const Policy& policy) {
  c10::SmallVector<NodePtr, 3> inputs;
  if (conv->plan->im2col) {
    Im2col rewritten(*conv, value_of(input), weight_of(weight));
    inputs = {std::move(rewritten.input), std::move(rewritten.weight)};
    conv = std::move(rewritten.call);
  } else {
    const LazyStorage* lazy = lazy_storage_of(input);
    const bool input_waits = lazy && may_fold_later(*lazy->node);
    inputs.push_back(input_waits ? value_of(input) : value_as(input, conv->layout(input.sizes()), policy));
    inputs.push_back(weight_of(weight));
  }
  if (bias) {
    inputs.push_back(weight_of(*bias));
  }
  NodePtr node = make_extern(std::make_shared<DeferredConvolution>(conv), conv->output_sizes, inputs);
  node->from_hidden = conv->hidden;
  // Half-precision weights are never scaled, so only a Triton epilogue could absorb the ops that follow.
  node->foldable = policy.plans_for_gpu(node->device) || !at::isReducedFloatingType(node->dtype);
  return node;
}

// A tensor or a node as a lifted operand: an image in the backend's layout, or else the weight.
struct OperandReader {
  Operand image(const auto& value, IntArrayRef sizes) const {
    return read(value, triton.call.layout(sizes));
  }
  Operand weight(const auto& value) const {
    return read(value, triton.weight_strides());
  }
  Operand read(const at::Tensor& tensor, IntArrayRef strides) const {
    return triton.call.lift(read_as(tensor, strides, policy));
  }
  Operand read(const NodePtr& node, IntArrayRef strides) const {
    return triton.call.lift(read_node_as(node, strides, policy));
  }

  TritonConv triton;
  const Policy& policy;
};

NodePtr run_at_once(
    OpScope& scope,
    const OperandReader& reader,
    const auto& input,
    const auto& weight,
    const at::Tensor* bias) {
  const auto& [triton, policy] = reader;
  const ConvolutionCall& conv = triton.call;
  const bool fuses_bias = bias && conv.plan->add_bias;
  Operand operands[3];
  auto& [image, filters, addend] = operands;
  filters = reader.weight(weight);
  image = reader.image(input, triton.image);
  addend = bias && !fuses_bias ? read_as(*bias, 1, policy) : Operand();
  scope.run_now();
  Operand output = run_bare(triton, TritonConv::Result::Output, image, filters, policy);
  note_convolution(conv, c10::multiply_integers(conv.output_sizes) * c10::elementSize(triton.dtype));
  if (!output) {
    output = std::move(scope.call_library(convolution_call(conv, operands))[0].buffer);
  }
  return convolution_result(
      conv, std::move(output), conv.output_sizes, fuses_bias ? value_of(*bias) : NodePtr());
}

using Wanted = std::array<bool, 3>;

// Sets the wanted gradients of the input, the weight and the bias.
void differentiate(
    OpScope& scope,
    const OperandReader& reader,
    const Operand& output_gradient,
    const auto& input,
    const auto& weight,
    Wanted wanted,
    std::array<Operand, 3>& grads) {
  const auto& [triton, policy] = reader;
  const Operand operands[] = {output_gradient, reader.image(input, triton.image), reader.weight(weight)};
  scope.run_now();
  if (wanted[0]) {
    grads[0] = run_bare(triton, TritonConv::Result::InputGradient, operands[0], operands[2], policy);
  }
  if (wanted[1]) {
    grads[1] = run_bare(triton, TritonConv::Result::WeightGradient, operands[1], operands[0], policy);
  }
  const Wanted missing{wanted[0] && !grads[0], wanted[1] && !grads[1], wanted[2]};
  if (!contains(missing, true)) {
    return;
  }
  Key key = triton.call.key();
  key.push_back(missing[0] | missing[1] << 1 | missing[2] << 2);
  const auto by_library = [conv = triton.call.shared_from_this(), missing](Tensors tensors) {
    const std::array<at::Tensor, 3> all = convolve_backward(*conv, tensors, missing);
    return PreparedCall::Values(all.begin(), all.end());
  };
  CallResults computed = scope.call_library(OwnCall{std::move(key), operands, by_library});
  for (size_t i = 0; i < 3; ++i) {
    if (missing[i]) {
      grads[i] = std::move(computed[i].buffer);
    }
  }
}

at::Tensor
bias_gradient(const ConvolutionCall& conv, const at::Tensor& output_gradient, const Policy& policy) {
  const uint32_t all_but_channels = ((1u << conv.output_sizes.size()) - 1) & ~2u;
  NodePtr sum = make_reduction(*conv.plan->sum_bias, value_of(output_gradient), all_but_channels, false, {});
  // It would borrow a plain tensor.
  if (!lazy_storage_of(output_gradient)) {
    evaluate(sum, std::nullopt, policy);
  }
  return make_lazy(std::move(sum), 1, policy);
}

} // namespace

bool run_convolution(const Call& call, const Rule& rule) {
  const Policy& policy = *rule.policy;
  if (!call.argument(0).toTensor().defined() || !call.argument(1).toTensor().defined()) {
    return false;
  }
  const at::Tensor &input = *call.tensors[0], &weight = *call.tensors[1];
  const at::Tensor* bias = call.tensors.size() > 2 ? call.tensors[2] : nullptr;
  const std::shared_ptr<const ConvolutionCall> planned = plan_convolution(call, 3, input, weight, policy);
  if (!planned || (bias && !bias->sizes().equals(planned->output_sizes[1]))) {
    return false;
  }
  OpScope scope(call, rule);
  const ScalarType dtype = input.scalar_type();
  NodePtr result;
  if (planned->plan->deferred && !call.needs_grad) {
    result = defer(planned, input, weight, bias, policy);
  } else if (planned->plan->im2col) {
    const auto [conv, rows, filters] = Im2col(*planned, value_of(input), value_of(weight));
    result = run_at_once(scope, {{*conv, rows->sizes, filters->sizes, dtype}, policy}, rows, filters, bias);
  } else {
    result =
        run_at_once(scope, {{*planned, input.sizes(), weight.sizes(), dtype}, policy}, input, weight, bias);
  }
  scope.commit(
      make_lazy(std::move(result), format_strides(planned->output_sizes, planned->visible_format), policy));
  return true;
}

bool run_convolution_backward(const Call& call, const Rule& rule) {
  const Policy& policy = *rule.policy;
  const std::shared_ptr<const ConvolutionCall> planned = call.tensors.size() == 3
      ? plan_convolution(call, 4, *call.tensors[1], *call.tensors[2], policy)
      : nullptr;
  if (!planned || !call.tensors[0]->sizes().equals(planned->output_sizes)) {
    return false;
  }
  const ConvolutionCall& conv = *planned;
  if (call.device.is_cuda() &&
      (may_suggest_another_format(*call.tensors[0], conv) ||
       may_suggest_another_format(*call.tensors[1], conv))) {
    return false;
  }
  const c10::ArrayRef<c10::IValue> mask = call.argument(10).toListRef();
  const bool fuses_bias = mask[2].toBool() && conv.plan->sum_bias;
  Wanted wanted{mask[0].toBool(), mask[1].toBool(), mask[2].toBool() && !fuses_bias};
  const at::Tensor &output_gradient = *call.tensors[0], &input = *call.tensors[1], &weight = *call.tensors[2];
  const OperandReader reader{{conv, input.sizes(), weight.sizes(), input.scalar_type()}, policy};
  std::array<Operand, 3> grads;
  at::Tensor results[3];
  OpScope scope(call, rule);
  // The bias's gradient is a waiting sum. It joins the kernel that computes the output's gradient if there is
  // to be one, and otherwise autocast's cast.
  if (fuses_bias && is_pending(output_gradient)) {
    results[2] = bias_gradient(conv, output_gradient, policy);
  }
  const Operand gradient = reader.image(output_gradient, conv.output_sizes);
  note_convolution(conv, gradient.bytes());
  if (conv.plan->im2col && std::exchange(wanted[1], false)) {
    const auto [narrow, rows, filters] = Im2col(conv, value_of(input), value_of(weight));
    const OperandReader unfolded{{*narrow, rows->sizes, filters->sizes, rows->dtype}, policy};
    differentiate(scope, unfolded, gradient, rows, filters, {false, true, false}, grads);
    results[1] = make_lazy(
        fold_weight_gradient(result_node(std::exchange(grads[1], {}), filters->sizes), weight.sizes()),
        format_strides(weight.sizes(), conv.visible_format),
        policy);
  }
  if (contains(wanted, true)) {
    differentiate(scope, reader, gradient, input, weight, wanted, grads);
  }
  if (fuses_bias && !results[2].defined()) {
    results[2] = bias_gradient(conv, output_gradient, policy);
  }

  for (size_t i = 0; i < 2; ++i) {
    if (grads[i]) {
      const IntArrayRef shape = call.tensors[i + 1]->sizes();
      NodePtr node = result_node(std::move(grads[i]), shape);
      // A weight's gradient always ends up in eager's layout. Making that copy explicit keeps it out of the
      // `restores` count.
      results[i] = make_lazy(
          i == 1 && conv.hidden ? make_copy(std::move(node)) : node,
          format_strides(shape, conv.visible_format),
          policy);
    }
  }
  if (!fuses_bias && grads[2]) {
    const Dims strides = grads[2].strides;
    results[2] = adopt(std::move(grads[2]), strides, 0, policy);
  }
  scope.commit(results);
  return true;
}

} // namespace eagerlayout
