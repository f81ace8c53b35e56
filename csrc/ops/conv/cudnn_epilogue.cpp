#include "ops/conv/cudnn_epilogue.h"

#include "device/streams.h"
#include "ops/conv/library.h"

namespace eagerlayout {
namespace {

// The libraries choose a kernel by how its operands are aligned, up to this.
constexpr uintptr_t kAlignmentSeen = 32;

struct Verdicts {
  KeyMap<bool> keeps_nan;
};

at::Tensor run(
    const ConvolutionCall& call,
    const at::Tensor& input,
    const at::Tensor& weight,
    const at::Tensor& bias,
    const at::Tensor& residual) {
  if (residual.defined()) {
    return at::cudnn_convolution_add_relu(
        input, weight, residual, 1, bias, call.stride, call.padding, call.dilation, call.groups);
  }
  if (call.is_matmul()) {
    return as_image(at::_addmm_activation(bias, as_rows(input), as_columns(weight)), input.sizes());
  }
  return at::cudnn_convolution_relu(
      input, weight, bias, call.stride, call.padding, call.dilation, call.groups);
}

// A library's fused ReLU may turn a NaN into zero, as oneDNN's does, and hide a diverged model. Which kernels
// do is undocumented, so each configuration is tried once with a bias of NaN.
bool keeps_nan(
    const ConvolutionCall& call,
    const at::Tensor& input,
    const at::Tensor& weight,
    const at::Tensor& bias,
    const at::Tensor& residual) {
  const auto misalignment = [](const at::Tensor& operand) {
    return static_cast<int64_t>(reinterpret_cast<uintptr_t>(operand.const_data_ptr()) % kAlignmentSeen);
  };
  // The trial's bias is a fresh, aligned allocation, so its verdict does not cover a misaligned one.
  if (misalignment(bias) != 0) {
    return false;
  }
  Key key{input.get_device(), static_cast<int64_t>(input.scalar_type()), call.is_matmul(), call.flags.bits()};
  for (IntArrayRef words :
       std::array<IntArrayRef, 5>{input.sizes(), weight.sizes(), call.stride, call.padding, call.dilation}) {
    key.append(words.begin(), words.end());
  }
  key.append({misalignment(input), misalignment(weight), residual.defined() ? misalignment(residual) : -1});
  auto& verdicts = immortal<Verdicts>().keeps_nan;
  if (const auto* found = verdicts.find(key)) {
    return *found;
  }
  const at::Tensor poison = at::full_like(bias, std::numeric_limits<double>::quiet_NaN());
  const bool verdict = read_flag(run(call, input, weight, poison, residual).isnan().all());
  return verdicts.remember(key, verdict, limits.exact_shapes);
}

} // namespace

at::Tensor convolve_with_relu(
    const ConvolutionCall& call,
    const at::Tensor& input,
    const at::Tensor& weight,
    const at::Tensor& bias,
    const at::Tensor& residual) {
  return keeps_nan(call, input, weight, bias, residual) ? run(call, input, weight, bias, residual)
                                                        : at::Tensor();
}

} // namespace eagerlayout
