// The ATen fallback: evaluates pending nodes one op at a time, when no fused kernel is available. Needs the
// Lock and a QueueScope.
#pragma once

#include "ir/node.h"

namespace eagerlayout {

// Computes nodes with ATen. Use one object for all the outputs of a kernel, so that a mean and a variance can
// share one call of `var_mean`.
class AtenFallback {
 public:
  // Turns `node` into a buffer, with `strides` if given. The pending nodes below it become buffers too,
  // except for views and constants.
  void store(Node& node, const std::optional<Dims>& strides);
  // May return a view of another node's buffer.
  at::Tensor read(Node& node);

 private:
  at::Tensor compute(Node& node);
  at::Tensor read_view(const Node& view);
  at::Tensor call(
      const c10::OperatorHandle& op,
      const Node& node,
      c10::ArrayRef<at::Tensor> inputs,
      const at::Tensor& out = {});

  // The last call of an op with several results, such as `var_mean`, of which another node may want one.
  struct SharedCall {
    c10::OperatorHandle op;
    Primitive::Role role;
    NodePtr input;
    // The arguments after the input.
    torch::jit::Stack options;
    torch::jit::Stack results;
  };
  std::optional<SharedCall> shared_;
};

// The node's value, computed on a copy of its graph so that the node stays pending. Do not write to the
// result.
at::Tensor evaluate_copy(Node& node);

} // namespace eagerlayout
