#include "ops/matmul/padding.h"

#include "base/limits.h"
#include "eval/evaluate.h"
#include "ops/matmul/matmul.h"
#include "ops/op_scope.h"
#include "tensor/lazy_tensor.h"
#include "tensor/operands.h"

namespace eagerlayout {
namespace {

// Tensor cores need rows that start at multiples of this many elements.
constexpr int64_t kAlignment = 8;
// Padded rows fill whole cache lines, which costs little more.
constexpr int64_t kPaddedAlignment = 64;

// The dimension of a matrix that is contiguous in memory.
int64_t inner_dim(IntArrayRef strides) {
  return strides[0] == 1 && strides[1] != 1 ? 0 : 1;
}

bool is_aligned(IntArrayRef strides) {
  const int64_t inner = inner_dim(strides);
  return strides[inner] == 1 && strides[1 - inner] % kAlignment == 0 && strides[1 - inner] > 0;
}

Dims padded_strides(IntArrayRef sizes, int64_t inner) {
  const int64_t length = sizes[inner];
  Dims strides(2, length % kAlignment == 0 ? length : (length / kPaddedAlignment + 1) * kPaddedAlignment);
  strides[inner] = 1;
  return strides;
}

Operand read_aligned(const at::Tensor& matrix, const Policy& policy) {
  const NodePtr value = value_of(matrix);
  const std::optional<Location> location = locate(*value);
  if (location && is_aligned(location->strides) && location->buffer->is_private()) {
    return operand_at(*location, matrix.sizes());
  }
  if (is_aligned(matrix.strides())) {
    return read_visible(matrix);
  }
  // The padded copy becomes the lazy storage's value, so that the second matmul of a backward pass reuses it.
  if (LazyStorage* lazy = lazy_storage_of(matrix); lazy && covers_storage(matrix, *lazy) && !location) {
    lazy->bind(value, matrix.strides());
  }
  return read_node_as(value, padded_strides(matrix.sizes(), inner_dim(matrix.strides())), policy);
}

// A range of one of the matmul's three dimensions.
struct Span {
  at::Tensor of(const at::Tensor& tensor, int64_t dim) const {
    return tensor.narrow(dim, start, length);
  }
  int64_t start, length;
};

// Splits a dimension that is contiguous in memory into an aligned part and a remainder. Other dimensions stay
// whole.
c10::SmallVector<Span, 2> cut(int64_t size, bool along_memory) {
  const int64_t aligned = size / kAlignment * kAlignment;
  if (!along_memory || aligned == size || aligned == 0) {
    return {{0, size}};
  }
  return {{0, aligned}, {aligned, size - aligned}};
}

// The product, accumulated and returned in float32. Undefined if the GPU cannot do that.
at::Tensor widened_product(const at::Tensor& left, const at::Tensor& right) {
  try {
    return left.is_cuda() ? at::mm(left, right, at::kFloat)
                          : at::mm(left.to(at::kFloat), right.to(at::kFloat));
  } catch (const c10::Error&) {
    return {};
  }
}

// cuBLAS's fast kernels need aligned sizes as well as aligned rows, so each remainder gets a matmul of its
// own. When K is split, the two partial sums are added in float32 and rounded once, as in eager.
void multiply_in_blocks(
    const at::Tensor& product,
    const at::Tensor& left,
    const at::Tensor& right,
    const at::Tensor& bias,
    const at::Scalar& beta,
    const at::Scalar& alpha) {
  const bool left_by_rows = inner_dim(left.strides()) == 1, right_by_rows = inner_dim(right.strides()) == 1;
  const auto depths = cut(left.size(1), left_by_rows || !right_by_rows);
  for (Span rows : cut(left.size(0), !left_by_rows)) {
    for (Span columns : cut(right.size(1), true)) {
      const at::Tensor a = rows.of(left, 0), b = columns.of(right, 1);
      const at::Tensor addend = bias.defined() ? columns.of(bias, 0) : bias;
      at::Tensor block = columns.of(rows.of(product, 0), 1);
      const at::Tensor sum =
          depths.size() > 1 ? widened_product(depths[0].of(a, 1), depths[0].of(b, 0)) : at::Tensor();
      if (sum.defined()) {
        sum.addmm_(depths[1].of(a, 1).to(at::kFloat), depths[1].of(b, 0).to(at::kFloat), alpha, alpha);
        block.copy_(addend.defined() && !beta.equal(0) ? sum.add_(addend, beta) : sum);
      } else if (addend.defined()) {
        at::addmm_out(block, addend, a, b, beta, alpha);
      } else {
        at::mm_out(block, a, b);
      }
    }
  }
}

} // namespace

bool run_aligned_matmul(const Call& call, const Rule& rule) {
  const Policy& policy = *rule.policy;
  const std::optional<Matmul> matmul = Matmul::of(call);
  if (!matmul || !at::isReducedFloatingType(matmul->left.scalar_type()) ||
      (is_aligned(matmul->left.strides()) && is_aligned(matmul->right.strides()) &&
       matmul->sizes[1] % kAlignment == 0) ||
      !matmul->is_usual() || !policy.plans_for_gpu(call.device) ||
      matmul->shortest_side() < (policy.force ? 2 : limits.padded_matmul_extent) ||
      forbids_split_k(matmul->left.scalar_type())) {
    return false;
  }
  call.why_unfused = "its rows are padded for tensor cores";
  OpScope scope(call, rule);
  const Pass pass = is_aligned(matmul->right.strides()) ? matmul->use_cached_weight(rule) : call.pass();
  const Operand operands[] = {
      read_aligned(matmul->left, policy),
      read_aligned(matmul->right, policy),
      matmul->bias ? read_visible(*matmul->bias) : Operand()};
  const Number beta = matmul->beta(), alpha = matmul->alpha();
  const Dims sizes = matmul->sizes;
  const auto multiply = [=](Tensors tensors) {
    const ProfiledAs row("padded_matmul");
    at::Tensor padded = at::empty_strided(sizes, padded_strides(sizes, 1), tensors[0].options());
    multiply_in_blocks(padded, tensors[0], tensors[1], tensors[2], beta.scalar(), alpha.scalar());
    return PreparedCall::Values{std::move(padded)};
  };
  Key key{std::bit_cast<int64_t>(beta.real), std::bit_cast<int64_t>(alpha.real)};
  CallResults product = scope.call_library(OwnCall{std::move(key), operands, multiply});
  scope.commit(adopt(std::move(product[0].buffer), row_major_strides(sizes), pass, policy));
  return true;
}

} // namespace eagerlayout
