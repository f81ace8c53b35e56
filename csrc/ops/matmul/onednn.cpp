#include "ops/matmul/onednn.h"

#include <ATen/Version.h>

#include "base/calls.h"
#include "ops/matmul/matmul.h"
#include "ops/op_scope.h"
#include "tensor/lazy_tensor.h"
#include "tensor/operands.h"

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

} // namespace

bool run_onednn_matmul(const Call& call, const Rule& rule) {
  const Policy& policy = *rule.policy;
  if (!(is_faster_here() || policy.force) || !at::hasMKLDNN() || !at::globalContext().userEnabledMkldnn()) {
    return false;
  }
  const std::optional<Matmul> matmul = Matmul::of(call);
  if (!matmul || matmul->left.scalar_type() != at::kFloat || matmul->shortest_side() < kMinSide ||
      matmul->left.numel() * matmul->sizes[1] < kMinWork || !matmul->is_usual() || matmul->beta().real != 1 ||
      matmul->alpha().real != 1 ||
      !std::ranges::all_of(
          call.tensors, [](const at::Tensor* each) { return each->is_non_overlapping_and_dense(); })) {
    return false;
  }
  call.why_unfused = "";
  OpScope scope(call, rule);
  const Pass pass = matmul->use_cached_weight(rule);
  // ATen would make the left operand contiguous with a slower kernel.
  const Operand operands[] = {
      read_as(matmul->left, row_major_strides(matmul->left.sizes()), policy),
      read_visible(matmul->right),
      matmul->bias ? read_visible(*matmul->bias) : Operand()};
  const auto multiply = [](Tensors tensors) {
    const c10::List<std::optional<at::Scalar>> no_scalars;
    return PreparedCall::Values{
        call_op("mkldnn::_linear_pointwise", tensors[0], tensors[1].t(), tensors[2], "none", no_scalars, "")};
  };
  CallResults product = scope.call_library(OwnCall{{}, operands, multiply});
  scope.commit(adopt(std::move(product[0].buffer), row_major_strides(matmul->sizes), pass, policy));
  return true;
}

} // namespace eagerlayout
