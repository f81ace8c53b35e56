#include "dispatch/decompositions.h"

#include "base/tensors.h"
#include "device/streams.h"
#include "tensor/operands.h"

namespace eagerlayout {
namespace {

// cuBLAS's fast kernels need rows of a multiple of this many half-precision elements.
constexpr int64_t kRowElements = 8;
// With fewer multiply-adds, or a shorter side, the padding costs more than the slow kernel.
constexpr int64_t kMinPaddedWork = int64_t{1} << 27;
constexpr int64_t kMinPaddedSide = 16;

int64_t padding_of(int64_t size) {
  return -size & (kRowElements - 1);
}

bool is_by_columns(const at::Tensor& matrices) {
  return matrices.stride(1) == 1 && matrices.stride(2) != 1;
}

// What `matrices` was padded to for an earlier product, if that has these sizes.
at::Tensor earlier_padding(const at::Tensor& matrices, IntArrayRef sizes, const Policy& policy) {
  const Lock lock;
  const LazyStorage* lazy = peek_lazy_storage(matrices);
  const bool is_kept = lazy && !lazy->belongs_to_another_thread() && lazy->node->omits_padding &&
      lazy->node->kind == Node::Kind::View && has_geometry(matrices, *lazy) &&
      sizes.equals(lazy->node->inputs[0]->sizes) && &lazy->node->lane == &Lane::current(matrices.device());
  return is_kept ? make_lazy(lazy->node->inputs[0], row_major_strides(sizes), policy) : at::Tensor();
}

// A backward pass multiplies most operands again. So one that is pending becomes a view of its padded copy,
// and is neither computed nor padded twice.
void keep_padding(const at::Tensor& matrices, const at::Tensor& padded) {
  const Lock lock;
  LazyStorage* lazy = peek_lazy_storage(matrices);
  const LazyStorage* whole = peek_lazy_storage(padded);
  if (lazy && whole && !lazy->belongs_to_another_thread() && !lazy->node->is_buffer() &&
      covers_storage(matrices, *lazy) && &lazy->node->lane == &whole->node->lane) {
    const Dims strides = row_major_strides(padded.sizes());
    NodePtr part = make_view(whole->node, strides, {matrices.sizes(), strides}, 0);
    part->omits_padding = true;
    lazy->bind(std::move(part), matrices.strides());
  }
}

// Adds zeros below and to the right, and keeps the order of the rows and columns in memory.
at::Tensor pad_matrices(const at::Tensor& matrices, int64_t below, int64_t right, const Policy& policy) {
  if (below + right == 0) {
    return matrices;
  }
  if (is_by_columns(matrices)) {
    return pad_matrices(matrices.mT(), right, below, policy).mT();
  }
  const IntArrayRef sizes = matrices.sizes();
  at::Tensor padded = earlier_padding(matrices, {sizes[0], sizes[1] + below, sizes[2] + right}, policy);
  if (!padded.defined()) {
    padded = at::constant_pad_nd(matrices, {0, right, 0, below});
    keep_padding(matrices, padded);
  }
  return padded;
}

// The padding joins the kernels that compute the operands, and the slice those that read the product.
bool run_padded_bmm(const Call& call, const Policy& policy) {
  const at::Tensor &left = *call.tensors[0], &right = *call.tensors[1];
  if (!policy.plans_for_gpu(call.device) || left.dim() != 3 || right.dim() != 3 ||
      !at::isReducedFloatingType(left.scalar_type()) || right.dtype() != left.dtype() ||
      left.device() != right.device() || left.size(0) != right.size(0) || left.size(2) != right.size(1)) {
    return false;
  }
  const int64_t rows = left.size(1), depth = left.size(2), columns = right.size(2);
  const int64_t more_rows = is_by_columns(left) ? padding_of(rows) : 0, more_columns = padding_of(columns);
  const int64_t more_depth = !is_by_columns(left) || is_by_columns(right) ? padding_of(depth) : 0;
  const bool pays = policy.force
      ? left.numel() * columns > 0
      : left.numel() * columns >= kMinPaddedWork && std::min({rows, depth, columns}) >= kMinPaddedSide;
  if (more_rows + more_columns + more_depth == 0 || !pays) {
    return false;
  }
  const at::Tensor product = at::bmm(
      pad_matrices(left, more_rows, more_depth, policy),
      pad_matrices(right, more_depth, more_columns, policy));
  call.finish(product.slice(1, 0, rows).slice(2, 0, columns).clone(at::MemoryFormat::Contiguous));
  return true;
}

// GradScaler's unscale. The gradients are only read here, and are scaled in the optimizer's kernel.
bool run_unscale(const Call& call, const Policy& policy) {
  const at::Tensor found = call.argument(1).toTensor(), inverse = call.argument(2).toTensor();
  const auto is_usual = [&](const at::Tensor* tensor) {
    return is_representable(*tensor) && tensor->scalar_type() == at::kFloat &&
        tensor->device() == call.device && tensor->is_non_overlapping_and_dense() && !tensor->is_inference();
  };
  const std::vector<at::Tensor> gradients = call.argument(0).toTensorVector();
  const auto is_own_storage = [](const at::Tensor& tensor) {
    return tensor.nbytes() == tensor.unsafeGetTensorImpl()->unsafe_storage().nbytes();
  };
  if (!policy.plans_for_gpu(call.device) || gradients.empty() ||
      call.tensors.size() != gradients.size() + 2 || found.dim() != 0 || inverse.dim() != 0 ||
      !std::ranges::all_of(call.tensors, is_usual) || !std::ranges::all_of(gradients, is_own_storage)) {
    return false;
  }
  const double infinity = std::numeric_limits<double>::infinity();
  const at::Tensor largest = at::stack(at::_foreach_norm(gradients, infinity)).max();
  found.masked_fill_(largest.lt(infinity).logical_not(), 1);
  at::_foreach_mul_(gradients, inverse);
  // Eager's kernel leaves their versions as they were.
  for (const at::Tensor& gradient : gradients) {
    c10::VariableVersion version = gradient.unsafeGetTensorImpl()->version_counter();
    version.set_version(version.current_version() - 1);
  }
  torch::jit::drop(call.stack, call.count);
  return true;
}

} // namespace

bool run_decomposed(const Call& call, const Rule& rule) {
  if (!call.all_ordinary || !lane_for_ops(call.device)) {
    return false;
  }
  // Autograd and autocast have seen the op itself.
  const c10::impl::ExcludeDispatchKeyGuard below(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  switch (rule.decomposition) {
    case Rule::Decomposition::None:
      break;
    case Rule::Decomposition::PaddedBmm:
      return run_padded_bmm(call, *rule.policy);
    case Rule::Decomposition::Unscale:
      return run_unscale(call, *rule.policy);
  }
  return false;
}

} // namespace eagerlayout
