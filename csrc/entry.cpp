#include "torch_headers.h"

#include <ATen/core/PythonFallbackKernel.h>

#include "entry.h"

namespace eagerlayout {
namespace {

constexpr c10::DispatchKey kEntryKey = c10::DispatchKey::PythonTLSSnapshot;

template <class Op, class Signature = typename Op::schema>
struct Entry;

template <class Op, class Result, class... Arguments>
struct Entry<Op, Result(Arguments...)> {
  static Result call(c10::DispatchKeySet keys, Arguments... arguments) {
    constexpr c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER, kEntryKey);
    const at::impl::MaybeSetTLSOnEntryGuard snapshot;
    return Op::redispatch(keys & below, std::forward<Arguments>(arguments)...);
  }
};

template <class Op>
void add(torch::Library& library) {
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name);
  if (!op.hasKernelForDispatchKey(kEntryKey)) {
    library.impl(c10::toString(op.operator_name()).c_str(), TORCH_FN(Entry<Op>::call));
  }
}

template <class... Ops>
void add_all(torch::Library& library) {
  (add<Ops>(library), ...);
}

} // namespace

void register_unboxed_entries() {
  using namespace at::_ops;
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", kEntryKey, __FILE__, __LINE__);
  add_all<conv2d, convolution, convolution_backward, linear, matmul, mm, addmm>(*library);
  add_all<batch_norm, _batch_norm_impl_index, native_batch_norm, native_batch_norm_backward>(*library);
  add_all<cudnn_batch_norm, layer_norm, native_layer_norm, native_layer_norm_backward>(*library);
  add_all<to_dtype, to_dtype_layout, _to_copy, empty_memory_format, at::_ops::clone, cat>(*library);
  add_all<detach, t, transpose_int, permute, view, reshape, _unsafe_view, _reshape_alias>(*library);
  add_all<expand, slice_Tensor, narrow, select_int, unsqueeze>(*library);
  add_all<add_Tensor, add__Tensor, mul_Tensor, sum_dim_IntList, mean_dim, dropout>(*library);
  add_all<relu, relu_, threshold_backward, hardtanh_, silu_, gelu>(*library);
}

} // namespace eagerlayout
