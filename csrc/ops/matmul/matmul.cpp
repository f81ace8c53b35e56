#include "ops/matmul/matmul.h"

#include "eval/cached_weights.h"
#include "ir/weight_cache.h"
#include "tensor/lazy_tensor.h"
#include "tensor/operands.h"

namespace eagerlayout {

constexpr size_t kBetaArgument = 3, kAlphaArgument = 4;

std::optional<Matmul> Matmul::of(const Call& call) {
  if (call.tensors.size() < 2 || !call.op.schema().overload_name().empty()) {
    return std::nullopt;
  }
  const at::Tensor &left = *call.tensors.end()[-2], &right = *call.tensors.back();
  if (left.dim() != 2 || right.dim() != 2) {
    return std::nullopt;
  }
  return Matmul{
      call, left, right, call.tensors.size() > 2 ? call.tensors[0] : nullptr, {left.size(0), right.size(1)}};
}

bool Matmul::is_usual() const {
  const auto is_like_left = [&](const at::Tensor* tensor) {
    return is_representable(*tensor) && tensor->device() == call.device && tensor->dtype() == left.dtype();
  };
  return left.size(1) == right.size(0) && std::ranges::all_of(call.tensors, is_like_left) &&
      (!bias ||
       (bias->sizes().equals(sizes[1]) && !call.argument(kBetaArgument).isComplexDouble() &&
        !call.argument(kAlphaArgument).isComplexDouble()));
}

Number Matmul::beta() const {
  return bias ? Number::of(call.argument(kBetaArgument).toScalar()) : Number::of(int64_t{1});
}

Number Matmul::alpha() const {
  return bias ? Number::of(call.argument(kAlphaArgument).toScalar()) : Number::of(int64_t{1});
}

Pass Matmul::use_cached_weight(const Rule& rule) const {
  Pass pass = call.pass();
  if (LazyStorage* lazy = rule.weights != 0 && !call.needs_grad ? lazy_storage_of(right) : nullptr) {
    use_weight_cache(lazy->node, lazy->strides, Admit::SeenBefore, pass, *rule.policy);
  }
  return pass;
}

} // namespace eagerlayout
