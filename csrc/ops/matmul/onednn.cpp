#include "ops/matmul/onednn.h"

#include <ATen/Version.h>

#include "base/calls.h"
#include "base/tensors.h"

namespace eagerlayout {
namespace {

// oneDNN takes a millisecond to prepare for each new shape, which this many multiply-adds soon repay.
constexpr int64_t kMinWork = int64_t{1} << 25;
// With a shorter side it is no faster.
constexpr int64_t kMinSide = 32;

bool is_faster_here() {
#ifdef __x86_64__
  static const bool is_faster = __builtin_cpu_is("amd") && at::get_cpu_capability() == "AVX512";
  return is_faster;
#else
  return false;
#endif
}

// oneDNN asks for a writable pointer, which would fire the write hook of the tensor's own storage.
at::Tensor for_reading(const at::Tensor& tensor) {
  return at::from_blob(
      const_cast<void*>(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(), at::kFloat);
}

} // namespace

bool multiply_with_onednn(const Call& call, const Policy& policy) {
  if (!call.device.is_cpu() || !(is_faster_here() || policy.force) || call.tensors.size() < 2 ||
      !call.op.schema().overload_name().empty() || !at::hasMKLDNN() ||
      !at::globalContext().userEnabledMkldnn()) {
    return false;
  }
  const at::Tensor &left = *call.tensors.end()[-2], &right = *call.tensors.back();
  const at::Tensor* bias = call.tensors.size() > 2 ? call.tensors[0] : nullptr;
  const auto is_usual = [](const at::Tensor* tensor) {
    return tensor->scalar_type() == at::kFloat && tensor->is_non_overlapping_and_dense() &&
        fits_its_storage(*tensor);
  };
  const auto is_one = [&](size_t index) {
    const c10::IValue& factor = call.argument(index);
    return factor.isInt() ? factor.toInt() == 1 : factor.isDouble() && factor.toDouble() == 1;
  };
  if (left.dim() != 2 || right.dim() != 2 || left.size(1) != right.size(0) ||
      left.numel() * right.size(1) < kMinWork ||
      std::min({left.size(0), left.size(1), right.size(1)}) < kMinSide ||
      !std::ranges::all_of(call.tensors, is_usual) ||
      (bias && !(bias->sizes().equals(right.size(1)) && is_one(3) && is_one(4)))) {
    return false;
  }
  const CleanDispatch dispatch;
  static const auto linear = c10::Dispatcher::singleton().findSchemaOrThrow("mkldnn::_linear_pointwise", "");
  torch::jit::Stack stack{
      for_reading(left),
      for_reading(right).t(),
      bias ? for_reading(*bias) : at::Tensor(),
      "none",
      c10::List<std::optional<at::Scalar>>(),
      ""};
  linear.callBoxed(stack);
  call.finish(std::move(stack[0]).toTensor());
  return true;
}

} // namespace eagerlayout
