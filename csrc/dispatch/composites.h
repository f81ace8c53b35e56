// Replacements for composite ops that take a wrong or a slow path under a dispatch mode. Each function takes
// its op's arguments, and returns the result, or nothing if the call should be dispatched as usual.
#pragma once

#include "dispatch/bypass.h"
#include "dispatch/shortcuts.h"

namespace eagerlayout {

// `keys` are the dispatch keys below PythonTLSSnapshot.
MaybeTensor intercept(
    at::_ops::linear,
    c10::DispatchKeySet keys,
    const at::Tensor& input,
    const at::Tensor& weight,
    const MaybeTensor& bias);

MaybeTensor intercept(
    at::_ops::index_put,
    c10::DispatchKeySet keys,
    const at::Tensor& self,
    const c10::List<MaybeTensor>& indices,
    const at::Tensor& values,
    bool accumulate);

MaybeTensor intercept(
    at::_ops::batch_norm,
    c10::DispatchKeySet keys,
    const at::Tensor& input,
    const MaybeTensor& weight,
    const MaybeTensor& bias,
    const MaybeTensor& running_mean,
    const MaybeTensor& running_var,
    bool training,
    double momentum,
    double eps,
    bool cudnn_enabled);

MaybeTensor intercept(
    at::_ops::scaled_dot_product_attention,
    c10::DispatchKeySet keys,
    const at::Tensor& query,
    const at::Tensor& key,
    const at::Tensor& value,
    const MaybeTensor& mask,
    double dropout,
    bool is_causal,
    std::optional<double> scale,
    bool shares_heads);

MaybeTensor intercept(
    at::_ops::to_dtype,
    c10::DispatchKeySet keys,
    const at::Tensor& self,
    ScalarType dtype,
    bool non_blocking,
    bool copy,
    std::optional<at::MemoryFormat> format);

// Under any mode the three `linalg` ops also compute the vectors, and on torch 2.11 `cumprod_backward` takes
// quadratic time.
template <class Op>
  requires kIsOneOf<
      Op,
      at::_ops::cumprod_backward,
      at::_ops::linalg_eigvals,
      at::_ops::linalg_eigvalsh,
      at::_ops::linalg_svdvals>
MaybeTensor intercept(Op op, c10::DispatchKeySet keys, const auto&... arguments) {
  if (!only_our_mode()) {
    return std::nullopt;
  }
  return call_without_mode(op, keys, {arguments...}, "torch has a slower path for it under a dispatch mode");
}

} // namespace eagerlayout
