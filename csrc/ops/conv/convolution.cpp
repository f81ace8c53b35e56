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
    conv = std::make_shared<ConvolutionCall>(std::move(rewritten.call));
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

NodePtr run_at_once(
    OpScope& scope,
    const ConvolutionCall& conv,
    const at::Tensor& input,
    const at::Tensor& weight,
    const at::Tensor* bias,
    const Policy& policy) {
  const bool fuses_bias = bias && conv.plan->add_bias;
  const TritonConv triton{conv, input.sizes(), weight.sizes(), input.scalar_type()};
  Operand operands[3];
  auto& [image, filters, addend] = operands;
  filters = conv.lift(read_as(weight, triton.weight_strides(), policy));
  image = conv.lift(read_as(input, conv.layout(input.sizes()), policy));
  addend = bias && !fuses_bias ? read_as(*bias, 1, policy) : Operand();
  scope.run_now();
  Operand output = run_bare(triton, TritonConv::Result::Output, image, filters, policy);
  note_convolution(conv, c10::multiply_integers(conv.output_sizes) * input.itemsize());
  if (!output) {
    output = std::move(scope.call_library(convolution_call(conv, operands))[0].buffer);
  }
  return convolution_result(
      conv, std::move(output), conv.output_sizes, fuses_bias ? value_of(*bias) : NodePtr());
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
  NodePtr result = planned->plan->deferred && !call.needs_grad
      ? defer(planned, input, weight, bias, policy)
      : run_at_once(scope, *planned, input, weight, bias, policy);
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
  const Dims& sizes = conv.output_sizes;
  if (call.device.is_cuda() &&
      (may_suggest_another_format(*call.tensors[0], conv) ||
       may_suggest_another_format(*call.tensors[1], conv))) {
    return false;
  }
  const c10::ArrayRef<c10::IValue> mask = call.argument(10).toListRef();
  const bool fuses_bias = mask[2].toBool() && conv.plan->sum_bias;
  const TritonConv triton{
      conv, call.tensors[1]->sizes(), call.tensors[2]->sizes(), call.tensors[1]->scalar_type()};
  Operand operands[3], grads[3];
  at::Tensor results[3];
  OpScope scope(call, rule);
  for (size_t i = 0; i < 3; ++i) {
    const Dims strides = i == 2 ? triton.weight_strides() : conv.layout(call.tensors[i]->sizes());
    operands[i] = conv.lift(read_as(*call.tensors[i], strides, policy));
  }
  scope.run_now();
  // The bias's gradient stays pending, so that it fuses with autocast's cast. It is evaluated now only if it
  // would borrow a plain tensor.
  if (fuses_bias) {
    const uint32_t all_but_channels = ((1u << sizes.size()) - 1) & ~2u;
    NodePtr sum =
        make_reduction(*conv.plan->sum_bias, value_of(*call.tensors[0]), all_but_channels, false, {});
    if (!lazy_storage_of(*call.tensors[0])) {
      evaluate(sum, std::nullopt, policy);
    }
    results[2] = make_lazy(std::move(sum), 1, policy);
  }
  if (mask[0].toBool()) {
    grads[0] = run_bare(triton, TritonConv::Result::InputGradient, operands[0], operands[2], policy);
  }
  if (mask[1].toBool()) {
    grads[1] = run_bare(triton, TritonConv::Result::WeightGradient, operands[1], operands[0], policy);
  }
  note_convolution(conv, operands[0].bytes());
  const auto is_missing = [&](size_t i) { return mask[i].toBool() && !grads[i]; };
  const std::array<bool, 3> missing{is_missing(0), is_missing(1), mask[2].toBool() && !fuses_bias};
  if (contains(missing, true)) {
    Key key = conv.key();
    key.push_back(missing[0] | missing[1] << 1 | missing[2] << 2);
    const auto differentiate = [planned, missing](Tensors tensors) {
      const std::array<at::Tensor, 3> all = convolve_backward(*planned, tensors, missing);
      return PreparedCall::Values(all.begin(), all.end());
    };
    CallResults computed = scope.call_library(OwnCall{std::move(key), operands, differentiate});
    for (size_t i = 0; i < 3; ++i) {
      if (!grads[i]) {
        grads[i] = std::move(computed[i].buffer);
      }
    }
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
