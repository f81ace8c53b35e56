// The commonest views of lazy tensors, made at the top of the dispatcher. Each gets the autograd node and the
// link to its base that torch would give it, without passing through three more kernels and being boxed. As
// in composites.h, a function returns nothing if the call should be dispatched as usual.
#pragma once

#include "dispatch/shortcuts.h"

namespace eagerlayout {

MaybeTensor
intercept(at::_ops::view, c10::DispatchKeySet keys, const at::Tensor& self, c10::SymIntArrayRef shape);

MaybeTensor
intercept(at::_ops::reshape, c10::DispatchKeySet keys, const at::Tensor& self, c10::SymIntArrayRef shape);

MaybeTensor intercept(
    at::_ops::transpose_int,
    c10::DispatchKeySet keys,
    const at::Tensor& self,
    int64_t first,
    int64_t second);

} // namespace eagerlayout
