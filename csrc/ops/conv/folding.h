// Runs deferred convolutions, with the constants that follow them folded into their weights.
#pragma once

#include "ir/extern_op.h"
#include "ops/conv/params.h"

namespace eagerlayout {

// The inputs of its node are the image, the weight and perhaps the bias.
class DeferredConvolution final : public ExternOp {
 public:
  explicit DeferredConvolution(std::shared_ptr<const ConvolutionCall> call) : call_(std::move(call)) {}

  // Tries a Triton kernel with the chain as its epilogue, and then the library with folded weights.
  bool run(Node& self, Links links, bool is_root, const Policy& policy) const override;

 private:
  const std::shared_ptr<const ConvolutionCall> call_;
};

// Whether a convolution below could fold but for a tensor that holds its result, as a local variable does
// until its function returns. Never if that convolution is itself waiting so, which keeps the GPU fed.
bool may_fold_later(const Node& node);

} // namespace eagerlayout
