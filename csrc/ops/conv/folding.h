// Runs deferred convolutions, and absorbs the pointwise ops that follow them into the weights or an epilogue.
#pragma once

#include "ir/extern_op.h"
#include "ops/conv/params.h"

namespace eagerlayout {

// The extern op of a pending convolution. Its node's inputs are the image, the weight and optionally the
// bias.
class DeferredConvolution final : public ExternOp {
 public:
  explicit DeferredConvolution(std::shared_ptr<const ConvolutionCall> call) : call_(std::move(call)) {}

  // Tries a Triton kernel with the chain as its epilogue, and then the library with folded weights.
  bool run(Node& self, Links links, bool is_root, const Policy& policy) const override;

 private:
  const std::shared_ptr<const ConvolutionCall> call_;
};

// Folding needs a convolution's output to have no other use. Returns whether a convolution below `node` could
// fold, except that a tensor still holds its output, as a Python local does until its function returns. The
// caller then leaves `node` pending, in the hope that the local is freed. Only one convolution is delayed in
// this way at a time, so that the GPU does not idle.
bool may_fold_later(const Node& node);

} // namespace eagerlayout
