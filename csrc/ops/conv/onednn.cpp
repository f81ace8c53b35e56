#include "ops/conv/onednn.h"

#include "base/calls.h"
#include "device/kernel.h"

namespace eagerlayout {
namespace {

using Role = Primitive::Role;

constexpr double kUnknown = std::numeric_limits<double>::infinity();
// Far enough below float32's maximum that no order of summation, and no Winograd-style transform, overflows.
constexpr double kSafeMagnitude = 0x1p100;
// A margin for rounding, both in the sums of the weights and in the convolution.
constexpr double kSlack = 2;

// An upper bound on the elements' absolute values. NaN if any element is NaN.
double measure(const at::Tensor& dense) {
  const auto [low, high] = at::aminmax(dense.as_strided({dense.numel()}, {1}));
  return std::abs(low.item<double>()) + std::abs(high.item<double>());
}

using Scalars = c10::List<std::optional<at::Scalar>>;

// An activation, as oneDNN's ops take it.
struct PostOp {
  const char* name = "none";
  Scalars scalars = Scalars();
  std::string_view algorithm = "";
};

std::string_view approximation_of(const Node& gelu) {
  return gelu.primitive->arguments.back().value.toStringView();
}

PostOp post_op_for(const Node& activation) {
  if (activation.has_role(Role::Silu)) {
    return {"swish"};
  }
  if (activation.has_role(Role::Gelu)) {
    return {.name = "gelu", .algorithm = approximation_of(activation)};
  }
  PostOp clamp{activation.has_role(Role::Relu) ? "relu" : "hardtanh"};
  for (const Number& limit : activation.scalars) {
    clamp.scalars.push_back(limit.real);
  }
  return clamp;
}

} // namespace

bool is_onednn_activation(const Node& node) {
  return node.has_role(Role::Relu) || node.has_role(Role::Hardtanh) ||
      (node.dtype == at::kFloat && (node.has_role(Role::Silu) || node.has_role(Role::Gelu)));
}

bool needs_finite_input(const Node& activation) {
  return !activation.has_role(Role::Silu) &&
      !(activation.has_role(Role::Gelu) && approximation_of(activation) == "tanh");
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

std::pair<at::Tensor, double> convolve_with_onednn(
    const ConvolutionCall& call,
    Tensors operands,
    double input_magnitude,
    const CachedWeights* prepacked,
    const Node* activation) {
  const at::Tensor& input = operands[0];
  const bool boundable = prepacked && input.scalar_type() == at::kFloat;
  const auto bound = [&](double magnitude) {
    const double result = boundable ? prepacked->gain * magnitude + prepacked->offset : kUnknown;
    return result < kSafeMagnitude ? result : kUnknown;
  };
  double magnitude = bound(input_magnitude);
  if (activation && needs_finite_input(*activation)) {
    // Finite inputs that cannot overflow give a finite sum. Scanning the input costs less than a separate
    // activation over an output that is no smaller.
    if (boundable && magnitude == kUnknown && input.numel() <= activation->numel) {
      magnitude = bound(measure(input));
    }
    if (magnitude != kUnknown && activation->has_role(Role::Hardtanh)) {
      magnitude = std::max(std::abs(activation->scalars[0].real), std::abs(activation->scalars[1].real));
    }
    if (magnitude >= kSafeMagnitude) {
      return {at::Tensor(), kUnknown};
    }
  }
  const PostOp then = activation ? post_op_for(*activation) : PostOp{};
  return {
      call_op(
          "mkldnn::_convolution_pointwise",
          input,
          prepacked ? prepacked->weight : operands[1],
          operands[2],
          IntArrayRef(call.padding),
          IntArrayRef(call.stride),
          IntArrayRef(call.dilation),
          call.groups,
          then.name,
          then.scalars,
          then.algorithm),
      magnitude};
}

} // namespace eagerlayout
