// The commonest views of lazy tensors, made at the top of the dispatcher. Each gets the autograd node and the
// link to its base that torch would give it, without passing through three more kernels and being boxed. As
// in composites.h, a function returns nothing if the call should be dispatched as usual, which includes any
// call that must raise.
#pragma once

#include "dispatch/shortcuts.h"

namespace eagerlayout {

using Keys = c10::DispatchKeySet;
using MaybeIndex = std::optional<c10::SymInt>;

MaybeTensor intercept(at::_ops::view, Keys keys, const at::Tensor& self, c10::SymIntArrayRef shape);
MaybeTensor intercept(at::_ops::_unsafe_view, Keys keys, const at::Tensor& self, c10::SymIntArrayRef shape);
MaybeTensor intercept(at::_ops::reshape, Keys keys, const at::Tensor& self, c10::SymIntArrayRef shape);
MaybeTensor intercept(at::_ops::t, Keys keys, const at::Tensor& self);
MaybeTensor
intercept(at::_ops::transpose_int, Keys keys, const at::Tensor& self, int64_t first, int64_t second);
MaybeTensor intercept(at::_ops::permute, Keys keys, const at::Tensor& self, IntArrayRef order);
MaybeTensor intercept(at::_ops::unsqueeze, Keys keys, const at::Tensor& self, int64_t dim);
MaybeTensor
intercept(at::_ops::expand, Keys keys, const at::Tensor& self, c10::SymIntArrayRef shape, bool implicit);
MaybeTensor
intercept(at::_ops::select_int, Keys keys, const at::Tensor& self, int64_t dim, const c10::SymInt& index);
MaybeTensor intercept(
    at::_ops::slice_Tensor,
    Keys keys,
    const at::Tensor& self,
    int64_t dim,
    const MaybeIndex& start,
    const MaybeIndex& end,
    const c10::SymInt& step);

} // namespace eagerlayout
