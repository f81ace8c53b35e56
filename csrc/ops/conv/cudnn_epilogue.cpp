#include "ops/conv/cudnn_epilogue.h"

#include "device/streams.h"
#include "ops/conv/library.h"

namespace eagerlayout {
namespace {

// The libraries choose a kernel by how its operands are aligned, up to this.
constexpr int64_t kAlignmentSeen = 32;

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
bool keeps_nan(const ConvolutionCall& call, const Operand (&operands)[4], const Policy& policy) {
  const auto& [input, weight, bias, residual] = operands;
  // The trial's bias is a fresh, aligned allocation, so its verdict does not cover a misaligned one.
  if (bias.misalignment(kAlignmentSeen) != 0) {
    return false;
  }
  const c10::Device device = input.storage.device();
  Key key{device.index(), static_cast<int64_t>(input.dtype), call.is_matmul(), call.flags.bits()};
  for (const Dims* words : {&input.sizes, &weight.sizes, &call.stride, &call.padding, &call.dilation}) {
    key.append(*words);
  }
  for (const Operand* operand : {&input, &weight, &residual}) {
    key.push_back(*operand ? operand->misalignment(kAlignmentSeen) : -1);
  }
  auto& verdicts = immortal<Verdicts>().keeps_nan;
  if (const auto* found = verdicts.find(key)) {
    return *found;
  }
  if (Lane::current(device).capture) {
    return false;
  }
  const auto trial = [held = call.shared_from_this()](Tensors tensors) {
    const at::Tensor poison = at::full_like(tensors[2], std::numeric_limits<double>::quiet_NaN());
    return PreparedCall::Values{run(*held, tensors[0], tensors[1], poison, tensors[3]).isnan().all()};
  };
  const CallResults flag = call_library(OwnCall{call.key(), operands, trial}, device, policy);
  return verdicts.remember(key, read_flag(to_tensor(flag[0].buffer)), limits.exact_shapes);
}

} // namespace

Operand convolve_with_relu(const ConvolutionCall& call, const Operand (&operands)[4], const Policy& policy) {
  if (!keeps_nan(call, operands, policy)) {
    return {};
  }
  const auto fused = [held = call.shared_from_this()](Tensors tensors) {
    return PreparedCall::Values{run(*held, tensors[0], tensors[1], tensors[2], tensors[3])};
  };
  const c10::Device device = operands[0].storage.device();
  return std::move(call_library(OwnCall{call.key(), operands, fused}, device, policy)[0].buffer);
}

} // namespace eagerlayout
