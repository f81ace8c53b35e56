// A call of `mm` or `addmm`, as the routes that replace its kernel see it.
#pragma once

#include "ops/call.h"
#include "ops/rule.h"

namespace eagerlayout {

struct Matmul {
  // Empty unless the call multiplies two matrices into a new one.
  static std::optional<Matmul> of(const Call& call);

  // False if the call would raise, or if its bias is not a row.
  bool is_usual() const;
  // The next three need is_usual().
  Number beta() const;
  Number alpha() const;
  int64_t shortest_side() const {
    return std::min({sizes[0], sizes[1], left.size(1)});
  }
  // Lets the weight cache supply `right`, if it is a weight that is derived on each call. Returns the id of
  // the forward pass that the product belongs to. Needs an OpScope.
  Pass use_cached_weight(const Rule& rule) const;

  const Call& call;
  const at::Tensor &left, &right;
  const at::Tensor* bias;
  // Of the product.
  Dims sizes;
};

} // namespace eagerlayout
