#include "ops/conv/onednn.h"

#include "device/kernel.h"

namespace eagerlayout {
namespace {

constexpr double kUnknown = std::numeric_limits<double>::infinity();
// Far enough below float32's maximum that no order of summation, and no Winograd-style transform, overflows.
constexpr double kSafeMagnitude = 0x1p100;
// A margin for rounding, both in the sums of the weights and in the convolution.
constexpr double kSlack = 2;

template <class... Arguments>
at::Tensor call_op(const char* name, Arguments&&... arguments) {
  torch::jit::Stack stack;
  torch::jit::push(stack, std::forward<Arguments>(arguments)...);
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(stack);
  return std::move(stack[0]).toTensor();
}

// An upper bound on the elements' absolute values. NaN if any element is NaN.
double measure(const at::Tensor& dense) {
  const auto [low, high] = at::aminmax(dense.as_strided({dense.numel()}, {1}));
  return std::abs(low.item<double>()) + std::abs(high.item<double>());
}

using Scalars = c10::List<std::optional<at::Scalar>>;

at::Tensor convolve_then(
    const ConvolutionCall& call,
    Tensors operands,
    const char* activation,
    const Scalars& scalars,
    std::string_view algorithm = "") {
  return call_op(
      "mkldnn::_convolution_pointwise",
      operands[0],
      operands[1],
      operands[2],
      IntArrayRef(call.padding),
      IntArrayRef(call.stride),
      IntArrayRef(call.dilation),
      call.groups,
      activation,
      scalars,
      algorithm);
}

} // namespace

bool is_smooth_activation(const Node& activation) {
  return activation.dtype == at::kFloat &&
      (activation.has_role(Primitive::Role::Silu) || activation.has_role(Primitive::Role::Gelu));
}

at::Tensor convolve_smoothly(const ConvolutionCall& call, Tensors operands, const Node& activation) {
  if (activation.has_role(Primitive::Role::Silu)) {
    return convolve_then(call, operands, "swish", Scalars());
  }
  return convolve_then(
      call, operands, "gelu", Scalars(), activation.primitive->arguments.back().value.toStringView());
}

CachedWeights prepack(
    const ConvolutionCall& call,
    const at::Tensor& weight,
    const at::Tensor& bias,
    IntArrayRef input_sizes) {
  return {
      call_op(
          "mkldnn::_reorder_convolution_weight",
          weight,
          IntArrayRef(call.padding),
          IntArrayRef(call.stride),
          IntArrayRef(call.dilation),
          call.groups,
          input_sizes),
      bias,
      kSlack * weight.abs().sum({1, 2, 3}, false, at::kDouble).max().item<double>(),
      kSlack * bias.abs().max().item<double>()};
}

std::pair<at::Tensor, double> convolve_prepacked(
    const ConvolutionCall& call,
    const at::Tensor& input,
    double input_magnitude,
    const CachedWeights& weights,
    const at::Tensor& bias,
    const Node* activation) {
  const bool boundable = input.scalar_type() == at::kFloat;
  const auto bound = [&](double magnitude) {
    const double result = weights.gain * magnitude + weights.offset;
    return boundable && result < kSafeMagnitude ? result : kUnknown;
  };
  double magnitude = bound(input_magnitude);
  if (activation && is_smooth_activation(*activation)) {
    return {convolve_smoothly(call, {input, weights.weight, bias}, *activation), magnitude};
  }
  const char* name = "none";
  Scalars scalars;
  if (activation) {
    // oneDNN's ReLU and hardtanh turn a NaN into a number, so we must prove that none arises. Finite inputs
    // that cannot overflow make none. Scanning the input costs less than a separate activation over an output
    // that is no smaller.
    if (boundable && magnitude == kUnknown && input.numel() <= activation->numel) {
      magnitude = bound(measure(input));
    }
    if (magnitude == kUnknown) {
      return {at::Tensor(), kUnknown};
    }
    name = activation->scalars.empty() ? "relu" : "hardtanh";
    if (!activation->scalars.empty()) {
      const double low = activation->scalars[0].real, high = activation->scalars[1].real;
      magnitude = std::max(std::abs(low), std::abs(high));
      if (magnitude >= kSafeMagnitude) {
        return {at::Tensor(), kUnknown};
      }
      scalars.push_back(low);
      scalars.push_back(high);
    }
  }
  return {convolve_then(call, {input, weights.weight, bias}, name, scalars), magnitude};
}

} // namespace eagerlayout
